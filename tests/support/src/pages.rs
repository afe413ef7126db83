//! The snippets of the docs, for tests to run.

/// The text of each block of `page` that is fenced as `language`.
pub fn blocks(page: &str, language: &str) -> Vec<String> {
    let fenced = page.split("```").skip(1).step_by(2);
    let blocks = fenced.filter_map(|block| block.split_once('\n'));
    blocks
        .filter(|(fence, _)| fence.split(' ').next() == Some(language))
        .map(|(_, text)| text.into())
        .collect()
}
