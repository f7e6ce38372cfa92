//! The two ways to an shm lane: by an abstract name within one network namespace, and through a folder between them.

mod callback;
mod drop_box;
mod entries;
mod folder;
mod nearby;

pub use entries::{await_removal, forget_in_child};
pub use folder::Folder;
pub use nearby::Shm;
