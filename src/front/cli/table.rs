//! Aligned columns for the terminal.

/// Lays out rows. The first `text_columns` are aligned left, and the others, which hold numbers, right.
pub fn table(rows: &[Vec<String>], text_columns: usize) -> String {
    let width = |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cell = |(column, (text, &width)): (usize, (&String, &usize))| {
            if column < text_columns { format!("{text:<width$}") } else { format!("{text:>width$}") }
        };
        row.iter().zip(&widths).enumerate().map(cell).collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
