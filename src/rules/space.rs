//! What counts as white space in a rule file.

/// Whether `c` separates words in a rule file: white space, DOS's end-of-file mark, or one of the invisible characters
/// that copying from a web page or joining files leaves behind.
pub(crate) fn is_space(c: char) -> bool {
    !c.is_ascii_graphic()
        && (c.is_whitespace() || matches!(c, '\u{1a}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}'))
}
