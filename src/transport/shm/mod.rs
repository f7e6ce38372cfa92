//! The two ways to an shm lane: by an abstract name within one network namespace, and through a folder between them.

mod entries;
mod folder;
mod nearby;
mod reply_socket;
mod udp_callback;

pub use entries::{await_removal, forget_in_child};
pub use folder::Folder;
pub use nearby::Shm;
