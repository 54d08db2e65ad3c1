//! Values that are made on first use, without a lock. A process that forks while another thread holds a lock inherits
//! it locked for good. So threads that meet here each make the value, and one of them is kept.

pub use once_cell::race::OnceBox;

/// A static that is made on first use.
pub struct Lazy<T> {
    make: fn() -> T,
    value: OnceBox<T>,
}

impl<T> Lazy<T> {
    /// `make` may run more than once.
    pub const fn new(make: fn() -> T) -> Lazy<T> {
        Lazy { make, value: OnceBox::new() }
    }
}

impl<T> std::ops::Deref for Lazy<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.get_or_init(|| Box::new((self.make)()))
    }
}
