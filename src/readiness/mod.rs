//! poll, select and epoll; spin, then sleep.
