//! Fork, exec, exit, signal handlers, and changes of credentials.
