//! Each mistake has its place, its cause and a fix.

use super::try_load;

#[test]
fn a_mistake_names_its_column_its_cause_and_a_fix() {
    for (line, column, cause, fix) in [
        ("uze both server * *:*", 1, "unknown statement `uze`", "did you mean `use`?"),
        ("// note", 1, "unknown statement", "starts with `#`"),
        ("use rdma server * *:*", 5, "unknown verdict `rdma`", "one of: sdp, tcp, both"),
        ("use both sever * *:*", 10, "unknown role `sever`", "did you mean `server`?"),
        ("use both", 9, "the role is missing", "use VERDICT ROLE"),
        ("use both server *", 18, "the address is missing", "use VERDICT ROLE"),
        ("use both server *:*", 17, "the program is missing", "`*` for every program"),
        ("use both server * :", 19, "the address is missing", "`*` for every address"),
        ("use both server * *:", 21, "the port is missing", "`*` for every port"),
        ("use both server * 192.0.2.1 80", 19, "has no port", "add `:PORT`"),
        ("use both server * 2001:db8::1", 19, "has no port", "add `:PORT`"),
        ("use both server * 2001:db8::/64", 19, "has no port", "add `:PORT`"),
        ("use both server * *:65536", 21, "above 65535", "65535 or less"),
        ("use both server * *:99999999999999999999999", 21, "above 65535", "65535 or less"),
        ("use both server * *:25-22", 21, "is reversed", "`22-25`"),
        ("use both server * *:80,443", 21, "not a port", "one rule for each port"),
        ("use both server * *:http", 21, "not a port", "`5001`"),
        ("use both server * *:+80", 21, "not a port", "`5001`"),
        ("use both server * 192.0.2.256:*", 19, "not an IP address", "192.0.2.1"),
        ("use both server * 192.0.2.*:*", 19, "not an IP address", "192.0.2.0/24"),
        ("use both server * 192.0.2.010:*", 19, "not an IP address", "leading zeros"),
        ("use both server * db.example:*", 19, "not an IP address", "take names"),
        ("use both server * fe80::1%ib0:*", 19, "not an IP address", "zone"),
        ("use both server * 192.0.2.0/33:*", 19, "not a prefix length", "0 to 32"),
        ("use both server * 192.0.2.0/255.255.255.0:*", 19, "not a prefix length", "`/24`"),
        ("use both server \"ttcp\" *:*", 17, "in quotes", "leave the quotes out"),
        ("use both server caf\u{e9} *:* extra", 26, "unexpected `extra`", "one statement a line"),
        ("connect 192.0.2.1:80", 21, "the port is missing", "connect ADDRESS PORT"),
        ("log", 4, "the log option is missing", "destination, min-level"),
        ("log min-level high", 15, "not a log level", "from 1"),
        ("log destination stdout", 17, "unknown log destination", "stderr, syslog, file"),
        ("log destination file", 21, "the file name is missing", "`file NAME`"),
        ("set ringsize 1M", 5, "unknown setting", "did you mean `ring-size`?"),
        ("set spin", 9, "the value is missing", "set NAME VALUE"),
        ("set spin = 0", 5, "takes no `=`", "set NAME VALUE"),
    ] {
        let error = try_load(line).expect_err(line);
        let problem = &error.problems()[0];
        let placed = problem.place.as_ref().unwrap().column == column;
        assert!(placed && problem.flaw.cause.contains(cause) && problem.flaw.fix.contains(fix), "{problem:#}");
    }
}

#[test]
fn all_mistakes_show_at_once_in_the_order_of_the_file() {
    let error = try_load("set spin 5\r\nuse both client * *:*\r\nuse spd sever * 1.2.3:0-x\r\nfoo").unwrap_err();
    let places = error.problems().iter().flat_map(|problem| &problem.place).map(|place| (place.line, place.column));
    assert_eq!(places.collect::<Vec<_>>(), [(1, 10), (3, 5), (3, 9), (3, 17), (3, 23), (4, 1)]);
}

#[test]
fn the_short_form_is_one_line_that_counts_the_rest() {
    assert_eq!(try_load("\nfoo").unwrap_err().to_string(), "f:2:1: unknown statement `foo`");
    assert_eq!(try_load("a\nb").unwrap_err().to_string(), "f:1:1: unknown statement `a` (and 1 more mistake)");
    assert_eq!(try_load("a\nb\nc").unwrap_err().to_string(), "f:1:1: unknown statement `a` (and 2 more mistakes)");
}

#[test]
fn carets_stay_under_the_mistake_after_tabs() {
    let shown = format!("{:#}", try_load("\tuse\tboth\tsever * *:*").unwrap_err());
    assert!(shown.contains("    1 |  use both sever * *:*\n      |           ^^^^^\n"), "{shown}");
}

#[test]
fn a_very_long_line_gives_a_short_message() {
    let line = format!("{}{}", " ".repeat(100_000), "x".repeat(100_000));
    assert!(format!("{:#}", try_load(line).unwrap_err()).len() < 500);
}

#[test]
fn a_flood_of_mistakes_gives_the_first_hundred_and_a_count() {
    for line in ["x\n", "set x 1\n"] {
        let error = try_load(line.repeat(20_000)).unwrap_err();
        let lines: Vec<_> =
            error.problems().iter().flat_map(|problem| &problem.place).map(|place| place.line).collect();
        assert_eq!(lines, Vec::from_iter(1..=100));
        assert!(error.to_string().ends_with("(and 19999 more mistakes)"));
        assert!(format!("{error:#}").ends_with("\n\nand 19900 more"));
    }
}
