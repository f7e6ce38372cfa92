//! The logic behind `libsidelane.so`.
