//! JSON that is safe to show on a terminal.

use serde::Serialize;
use sidelane_core::observe::text::is_control;

/// One line, with its newline. It also escapes the control characters outside ASCII, which serde_json leaves alone.
pub fn line(value: &impl Serialize) -> serde_json::Result<String> {
    let mut text = String::new();
    for c in serde_json::to_string(value)?.chars() {
        if is_control(c) { text += &format!("\\u{:04x}", u32::from(c)) } else { text.push(c) }
    }
    Ok(text + "\n")
}
