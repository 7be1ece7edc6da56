//! A report as plain parts, and its two renderings. Text from a suite or a model stays text in both.

use std::fmt::Write;

const STYLE: &str = include_str!("style.css");

pub enum Part {
    Heading(String),
    Text(String),
    List(Vec<String>),
    Table(Table),
    Chart(Chart),
}

pub struct Table {
    /// The first row is the header.
    pub rows: Vec<Vec<String>>,
    /// How many of the first columns hold text. The others hold numbers.
    pub text_columns: usize,
}

pub struct Chart {
    pub file: String,
    pub title: String,
    pub svg: String,
}

pub fn markdown(title: &str, parts: &[Part]) -> String {
    let render = |part: &Part| match part {
        Part::Heading(text) => format!("## {}", literal(text)),
        Part::Text(text) => literal(text),
        Part::List(items) => {
            items.iter().map(|item| format!("- {}", literal(item))).collect::<Vec<_>>().join("\n")
        }
        Part::Chart(chart) => format!("![{}]({})", literal(&chart.title), chart.file),
        Part::Table(Table { rows, text_columns }) => {
            let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
            let mut lines: Vec<_> =
                rows.iter().map(|row| line(row.iter().map(|cell| literal(cell)).collect())).collect();
            let rule =
                (0..rows[0].len()).map(|column| if column < *text_columns { "---" } else { "---:" }.into());
            lines.insert(1, line(rule.collect()));
            lines.join("\n")
        }
    };
    format!("# {}\n\n{}\n", literal(title), parts.iter().map(render).collect::<Vec<_>>().join("\n\n"))
}

/// One page that fetches nothing and runs nothing.
pub fn html(title: &str, parts: &[Part]) -> String {
    let render = |part: &Part| match part {
        Part::Heading(text) => format!("<h2>{}</h2>", escape(text)),
        Part::Text(text) => format!("<p>{}</p>", escape(text)),
        Part::List(items) => format!(
            "<ul><li>{}</li></ul>",
            items.iter().map(|item| escape(item)).collect::<Vec<_>>().join("</li><li>")
        ),
        Part::Chart(chart) => format!("<figure>{}</figure>", chart.svg),
        Part::Table(table) => html_table(table),
    };
    let (title, body) = (escape(title), parts.iter().map(render).collect::<Vec<_>>().join("\n"));
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{title}</title>\n<style>\n{STYLE}</style>\n<main>\n<h1>{title}</h1>\n{body}\n</main>\n</html>\n"
    )
}

fn html_table(table: &Table) -> String {
    let mut html = String::from("<div class=\"table\"><table>");
    for (number, row) in table.rows.iter().enumerate() {
        let tag = if number == 0 { "th" } else { "td" };
        let starts_group = number > 1 && row[0] != table.rows[number - 1][0];
        html.push_str(if starts_group { "\n<tr class=\"group\">" } else { "\n<tr>" });
        for (column, cell) in row.iter().enumerate() {
            let class = if column < table.text_columns { "" } else { " class=\"number\"" };
            _ = write!(html, "<{tag}{class}>{}</{tag}>", escape(cell));
        }
        html.push_str("</tr>");
    }
    html + "</table></div>"
}

/// For HTML and XML, in text and in quoted attributes.
pub fn escape(text: &str) -> String {
    let text = text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// For Markdown, on one line. An underscore inside a word means nothing there, and stays as it is.
fn literal(text: &str) -> String {
    let characters: Vec<char> = text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect();
    let is_letter = |at: usize| characters.get(at).is_some_and(|c| c.is_alphanumeric());
    let mut literal = String::new();
    for (at, &c) in characters.iter().enumerate() {
        if "\\`*[]<>|&~$#".contains(c) || (c == '_' && !(is_letter(at.wrapping_sub(1)) && is_letter(at + 1)))
        {
            literal.push('\\');
        }
        literal.push(c);
    }
    literal
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_in_a_cell_stays_text() {
        let parts = [Part::Table(Table { rows: vec![vec!["<b>a|b</b>\n_c_ d_e".into()]], text_columns: 1 })];
        assert!(markdown("t", &parts).contains(r"| \<b\>a\|b\</b\> \_c\_ d_e |"));
        assert!(html("t", &parts).contains("<th>&lt;b&gt;a|b&lt;/b&gt; _c_ d_e</th>"));
    }
}
