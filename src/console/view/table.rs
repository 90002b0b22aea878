//! Draws tables whose columns are listed as data, and are dropped by rank when room runs short.

use unicode_width::UnicodeWidthStr;

use super::pane::{StyledLine, StyledSpan, cut, pad, span};
use crate::console::hosts::Host;
use crate::console::theme::FAINT;

#[derive(Clone, Copy, PartialEq)]
pub enum Align {
    Left,
    Right,
    /// The column is aligned left, and takes all the room that is left over.
    Rest,
}

pub struct Column<T> {
    pub title: &'static str,
    pub width: usize,
    pub align: Align,
    /// The columns with the highest rank are dropped first.
    pub rank: u8,
    /// This is given the host that the item is on, whose clock its moments are on.
    pub cell: fn(&T, &Host) -> StyledSpan,
}

pub const fn column<T>(
    title: &'static str,
    width: usize,
    align: Align,
    rank: u8,
    cell: fn(&T, &Host) -> StyledSpan,
) -> Column<T> {
    Column { title, width, align, rank, cell }
}

pub struct Table<'a, T> {
    columns: Vec<&'a Column<T>>,
    gap: usize,
    spare: usize,
}

impl<'a, T> Table<'a, T> {
    pub fn fit(all: &'a [Column<T>], width: usize) -> Self {
        let needed = |columns: &[&Column<T>], gap| {
            columns.iter().map(|column| column.width + gap).sum::<usize>().saturating_sub(gap)
        };
        let mut columns: Vec<_> = all.iter().collect();
        while needed(&columns, 1) > width {
            let least = columns.iter().map(|column| column.rank).max();
            columns.retain(|column| Some(column.rank) != least);
        }
        let gap = if needed(&columns, 2) <= width { 2 } else { 1 };
        Self { spare: width - needed(&columns, gap), columns, gap }
    }

    pub fn heading(&self) -> StyledLine {
        self.line(|column| span(column.title, FAINT))
    }

    pub fn row(&self, item: &T, host: &Host) -> StyledLine {
        self.line(|column| (column.cell)(item, host))
    }

    fn line(&self, cell: impl Fn(&Column<T>) -> StyledSpan) -> StyledLine {
        let place = |(index, column): (usize, &&Column<T>)| {
            let StyledSpan { content, style } = cell(column);
            let lead = if index == 0 { 0 } else { self.gap };
            let (lead, text) = match column.align {
                Align::Left => (lead, pad(&content, column.width)),
                Align::Rest => (lead, pad(&content, column.width + self.spare)),
                Align::Right => (lead + column.width.saturating_sub(content.width()), cut(&content, column.width)),
            };
            span(" ".repeat(lead) + &text, style)
        };
        self.columns.iter().enumerate().map(place).collect()
    }
}
