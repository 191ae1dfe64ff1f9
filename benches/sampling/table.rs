//! Markdown tables, printed a line at a time.

const NAME_WIDTH: usize = 36;
const LEAST_WIDTH: usize = 7;

/// The width of each column after the first.
pub struct Table(Vec<usize>);

impl Table {
    /// Prints the title and the header.
    pub fn start(title: &str, name: &str, headings: &[&str]) -> Self {
        let width = |heading: &&str| heading.chars().count().max(LEAST_WIDTH);
        let table = Self(headings.iter().map(width).collect());
        println!("\n{title}\n");
        table.line(name, headings);
        let rules: String = table.0.iter().map(|width| "-".repeat(width + 1) + ":|").collect();
        println!("|{}|{rules}", "-".repeat(NAME_WIDTH + 2));
        table
    }

    pub fn line(&self, name: &str, cells: &[impl AsRef<str>]) {
        let padded = cells.iter().zip(&self.0).map(|(cell, width)| (cell.as_ref(), width));
        let cells: String = padded.map(|(cell, width)| format!(" {cell:>width$} |")).collect();
        println!("| {name:<NAME_WIDTH$} |{cells}");
    }
}

/// The table of a cost on the wide row and the narrow one, each in microseconds and in reads.
pub struct ReadsTable {
    table: Table,
    most_reads: f64,
}

impl ReadsTable {
    pub fn start(title: &str, name: &str, most_reads: f64) -> Self {
        let headings = ["wide", "reads", "narrow", "reads", &format!("{most_reads} reads")];
        Self { table: Table::start(title, name, &headings), most_reads }
    }

    pub fn line(&self, name: &str, wide: (f64, f64), narrow: (f64, f64), is_held: bool) {
        let is_met = wide.1.max(narrow.1) <= self.most_reads;
        let mut cells = [wide.0, wide.1, narrow.0, narrow.1].map(|value| number(value, 1)).to_vec();
        cells.push(if is_held { verdict(is_met) } else { "exempt".to_owned() });
        self.table.line(name, &cells);
    }
}

/// Blank for what was not measured.
pub fn number(value: f64, decimals: usize) -> String {
    if value.is_nan() { String::new() } else { format!("{value:.decimals$}") }
}

pub fn times(ratio: f64) -> String {
    format!("{ratio:.1}×")
}

pub fn verdict(is_met: bool) -> String {
    if is_met { "met" } else { "MISSED" }.to_owned()
}
