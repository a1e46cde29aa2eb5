//! A table of objects that are named by their NIC and a number.

use core::ops::{Index, IndexMut, Range};

use crate::Refused;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Name {
    pub(crate) nic: u8,
    pub(crate) number: u32,
}

pub(crate) trait Object {
    /// What messages call it.
    const KIND: &'static str;
    /// The numbers that it may have.
    const NUMBERS: Range<u32> = 0..1 << 24;
}

/// An object keeps its slot for life. Numbers go up, so that a stale one names nothing.
pub(crate) struct Table<T, const N: usize> {
    slots: heapless::Vec<Option<(Name, T)>, N>,
    picked: u32,
}

impl<T: Object, const N: usize> Table<T, N> {
    /// Numbers up to here mean something else to a driver: 0x100 ends a receive's list.
    const RESERVED: u32 = 0x100;

    pub(crate) const fn new() -> Self {
        Self { slots: heapless::Vec::new(), picked: 0 }
    }

    pub(crate) fn insert(
        &mut self,
        nic: u8,
        number: Option<u32>,
        object: T,
    ) -> Result<(usize, Name), Refused> {
        let name = Name { nic, number: number.unwrap_or_else(|| self.pick(nic)) };
        if !T::NUMBERS.contains(&name.number) {
            return Err(Refused::Invalid("the number is out of range"));
        }
        if self.find(name).is_ok() {
            return Err(Refused::Taken(T::KIND));
        }
        let slot = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        if slot == self.slots.len() {
            self.slots.push(None).map_err(|_| Refused::Full(T::KIND))?;
        }
        self.slots[slot] = Some((name, object));
        Ok((slot, name))
    }

    fn pick(&mut self, nic: u8) -> u32 {
        loop {
            self.picked = self.picked % (T::NUMBERS.end - Self::RESERVED - 1) + 1;
            let number = Self::RESERVED + self.picked;
            if self.find(Name { nic, number }).is_err() {
                return number;
            }
        }
    }

    pub(crate) fn find(&self, name: Name) -> Result<usize, Refused> {
        let named = |slot: &Option<(Name, T)>| slot.as_ref().is_some_and(|slot| slot.0 == name);
        self.slots.iter().position(named).ok_or(Refused::Unknown(T::KIND, name.number))
    }

    pub(crate) fn remove(&mut self, slot: usize) {
        self.slots[slot] = None;
    }

    /// Every slot that may be in use.
    pub(crate) fn slots(&self) -> Range<usize> {
        0..self.slots.len()
    }

    pub(crate) fn name(&self, slot: usize) -> Option<Name> {
        self.slots[slot].as_ref().map(|(name, _)| *name)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(Name, T)> {
        self.slots.iter().flatten()
    }
}

impl<T, const N: usize> Index<usize> for Table<T, N> {
    type Output = T;

    fn index(&self, slot: usize) -> &T {
        &self.slots[slot].as_ref().expect("an object in use cannot be destroyed").1
    }
}

impl<T, const N: usize> IndexMut<usize> for Table<T, N> {
    fn index_mut(&mut self, slot: usize) -> &mut T {
        &mut self.slots[slot].as_mut().expect("an object in use cannot be destroyed").1
    }
}
