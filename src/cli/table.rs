//! Lays out text in columns.

use std::fmt::Display;

use unicode_width::UnicodeWidthStr;

/// A column is a heading and a function that fills its cell, from an item and from a value that all rows share.
pub type Column<Item, Shared> = (&'static str, fn(&Item, &Shared) -> String);

pub fn render<'a, Item: 'a, Shared>(
    columns: &[Column<Item, Shared>],
    items: impl IntoIterator<Item = &'a Item>,
    shared: &Shared,
) -> Vec<String> {
    let mut rows: Vec<Vec<String>> = vec![columns.iter().map(|(heading, _)| heading.to_string()).collect()];
    rows.extend(items.into_iter().map(|item| columns.iter().map(|(_, cell)| cell(item, shared)).collect()));
    let widest = |column| rows.iter().filter_map(|row| row.get(column)).map(|cell: &String| cell.width()).max();
    let widths: Vec<usize> = (0..columns.len()).filter_map(widest).collect();
    let pad = |(cell, width): (&String, &usize)| format!("{cell}{}", " ".repeat(width - cell.width() + 2));
    rows.iter().map(|row| row.iter().zip(&widths).map(pad).collect::<String>().trim_end().to_owned()).collect()
}

/// A dash means that there is no data, never zero.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}
