//! Compares what a command printed with what a page shows.

/// Each command of a `console` block, with the lines shown after it.
pub fn commands(block: &str) -> Vec<(&str, Vec<&str>)> {
    let mut commands: Vec<(&str, Vec<&str>)> = Vec::new();
    for line in block.lines() {
        match (line.strip_prefix("$ "), commands.last_mut()) {
            (Some(command), _) => commands.push((command, Vec::new())),
            (None, Some((_, shown))) => shown.push(line),
            (None, None) => commands.push((line, Vec::new())),
        }
    }
    commands
}

/// The first line of `shown` that was not printed. Ranks print in any order, so order does not count.
pub fn missing<'a>(shown: &[&'a str], printed: &str) -> Option<&'a str> {
    let collapse = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut unmatched: Vec<_> = printed.lines().map(collapse).collect();
    shown.iter().copied().filter(|line| !matches!(line.trim(), "" | "...")).find(|line| {
        let pattern = collapse(line);
        let found = unmatched.iter().position(|printed| fits(&pattern, printed));
        found.map(|index| unmatched.remove(index)).is_none()
    })
}

/// `...` stands for any text.
fn fits(pattern: &str, line: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once("...") else { return pattern == line };
    let Some(rest) = line.strip_prefix(start) else { return false };
    (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|tail| fits(pattern, tail))
}

#[test]
fn each_shown_line_needs_a_printed_one_of_its_own() {
    assert_eq!(commands("$ a\n1\n$ b\n"), [("a", vec!["1"]), ("b", vec![])]);
    let printed = "pid 4711 is late\n2   4\n";
    assert_eq!(missing(&["2 4", "...", "pid ... is ..."], printed), None);
    assert_eq!(missing(&["2 4", "2 4"], printed), Some("2 4"));
    assert_eq!(missing(&["pid ... is"], printed), Some("pid ... is"));
}
