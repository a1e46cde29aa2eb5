//! A panic that is easy to miss: an overflow, in a generic method that nothing calls or lists.

#![no_std]

mod counter {
    pub struct Counter<T>(u32, T);

    impl<T: Copy> Counter<T> {
        pub fn overflows(&self) -> (u32, T) {
            (self.0 + 1, self.1)
        }
    }
}

pub use counter::Counter;
