//! Doubly linked lists threaded through a table by index.
//!
//! An entry holds a [`Node`] for each list that it can be on at once, and each operation takes a
//! function that picks that node. A wrong index can spoil a list, but never memory.

/// The index of no entry.
pub(crate) const NIL: u32 = u32::MAX;

/// An entry's place on a list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Node {
    prev: u32,
    next: u32,
}

impl Default for Node {
    fn default() -> Self {
        Self { prev: NIL, next: NIL }
    }
}

impl Node {
    /// The entry after this one, or [`NIL`].
    #[inline(always)]
    pub(crate) fn next(self) -> u32 {
        self.next
    }

    /// Links an entry that is on no list into a stack.
    #[inline(always)]
    pub(crate) fn set_next(&mut self, next: u32) {
        self.next = next;
    }
}

/// The two ends of a list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct List {
    head: u32,
    tail: u32,
}

impl Default for List {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl List {
    pub(crate) const EMPTY: Self = Self { head: NIL, tail: NIL };

    /// The first entry, or [`NIL`].
    #[inline(always)]
    pub(crate) fn head(self) -> u32 {
        self.head
    }

    #[inline(always)]
    pub(crate) fn is_empty(self) -> bool {
        self.head == NIL
    }

    /// Appends an entry that is on no list through `node`.
    #[inline(always)]
    pub(crate) fn push<T>(
        &mut self,
        table: &mut [T],
        index: u32,
        node: impl Fn(&mut T) -> &mut Node,
    ) {
        let Some(entry) = table.get_mut(index as usize) else { return };
        *node(entry) = Node { prev: self.tail, next: NIL };
        match table.get_mut(self.tail as usize) {
            Some(last) => node(last).next = index,
            None => self.head = index,
        }
        self.tail = index;
    }

    /// Appends entries that are on no list, but still linked from `first` to `last`. There are none
    /// if `last` is [`NIL`].
    #[inline(always)]
    pub(crate) fn append<T>(
        &mut self,
        table: &mut [T],
        first: u32,
        last: u32,
        node: impl Fn(&mut T) -> &mut Node,
    ) {
        let Some(entry) = table.get_mut(last as usize) else { return };
        node(entry).next = NIL;
        if let Some(entry) = table.get_mut(first as usize) {
            node(entry).prev = self.tail;
        }
        match table.get_mut(self.tail as usize) {
            Some(before) => node(before).next = first,
            None => self.head = first,
        }
        self.tail = last;
    }

    /// The entry before `index`, which is on this list or is [`NIL`] for its end.
    #[inline(always)]
    pub(crate) fn before<T>(
        self,
        table: &mut [T],
        index: u32,
        node: impl Fn(&mut T) -> &mut Node,
    ) -> u32 {
        table.get_mut(index as usize).map_or(self.tail, |entry| node(entry).prev)
    }

    /// Takes out an entry that is on this list.
    #[inline(always)]
    pub(crate) fn remove<T>(
        &mut self,
        table: &mut [T],
        index: u32,
        node: impl Fn(&mut T) -> &mut Node,
    ) {
        let Some(entry) = table.get_mut(index as usize) else { return };
        let Node { prev, next } = *node(entry);
        match table.get_mut(prev as usize) {
            Some(before) => node(before).next = next,
            None => self.head = next,
        }
        match table.get_mut(next as usize) {
            Some(after) => node(after).prev = prev,
            None => self.tail = prev,
        }
    }

    /// Takes out the first entry.
    #[inline(always)]
    pub(crate) fn pop<T>(
        &mut self,
        table: &mut [T],
        node: impl Fn(&mut T) -> &mut Node,
    ) -> Option<u32> {
        let head = self.head;
        let next = node(table.get_mut(head as usize)?).next;
        self.start_at(table, next, node);
        Some(head)
    }

    /// Takes out every entry before `index`, which is on this list or is [`NIL`].
    #[inline(always)]
    pub(crate) fn start_at<T>(
        &mut self,
        table: &mut [T],
        index: u32,
        node: impl Fn(&mut T) -> &mut Node,
    ) {
        self.head = index;
        match table.get_mut(index as usize) {
            Some(first) => node(first).prev = NIL,
            None => self.tail = NIL,
        }
    }
}
