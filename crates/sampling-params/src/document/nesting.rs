//! The shapes of YAML and TOML on which their parsers take far more memory than the text does, and for
//! which they have no limits of their own. Each check streams over its parser's own tokens.

/// The parser holds a copy of a key, or of a merged map, for each level that it is inside.
#[cfg(feature = "yaml")]
pub(super) fn check_yaml(text: &str) -> Result<(), String> {
    use serde_saphyr::granit_parser::{Event, Parser};
    const MOST_NESTED_MERGES: usize = 2;

    #[derive(Default)]
    struct Level {
        is_map: bool,
        /// The nodes in it so far.
        nodes: usize,
        /// Whether its latest key is `<<`.
        merges: bool,
    }
    let mut open: Vec<Level> = Vec::new();
    // A malformed document is left for the real reading to report.
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let is_key = open.last().is_some_and(|level| level.is_map && level.nodes % 2 == 0);
        let (is_map, line) = (matches!(event, Event::MappingStart { .. }), span.start.line());
        match &event {
            Event::MappingStart { .. } | Event::SequenceStart { .. } if is_key => {
                return Err(format!("the key at line {line} is a list or a map, and not a name"));
            }
            Event::MappingStart { .. } | Event::SequenceStart { .. } => {
                if open.iter().filter(|level| level.merges).count() > MOST_NESTED_MERGES {
                    return Err(format!(
                        "merges at line {line} nest past the limit of {MOST_NESTED_MERGES}"
                    ));
                }
                if open.len() > super::tree::MAX_DEPTH {
                    break;
                }
                open.push(Level { is_map, ..Level::default() });
                continue;
            }
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } => drop(open.pop()),
            Event::Scalar { .. } | Event::Alias { .. } => {}
            _ => continue,
        }
        if let Some(level) = open.last_mut() {
            level.merges = level.is_map
                && level.nodes % 2 == 0
                && matches!(&event, Event::Scalar { value, .. } if value == "<<");
            level.nodes += 1;
        }
    }
    Ok(())
}

/// Each table takes the parser kilobytes, and two bytes of a dotted key make one.
#[cfg(feature = "toml")]
pub(super) fn check_toml(text: &str) -> Result<(), String> {
    use toml_parser::lexer::TokenKind::*;

    let (limit, mut tables) = (256 + text.len() / 64, 0);
    // For each bracket that is open, whether keys can stand in it.
    let (mut open, mut is_in_key) = (Vec::new(), true);
    for token in toml_parser::Source::new(text).lex() {
        match token.kind() {
            Dot if is_in_key => tables += 1,
            Equals => is_in_key = false,
            Newline if open.is_empty() => is_in_key = true,
            Comma => is_in_key = open.last() == Some(&true),
            kind @ (LeftCurlyBracket | LeftSquareBracket) => {
                is_in_key |= kind == LeftCurlyBracket;
                tables += usize::from(is_in_key);
                open.push(is_in_key);
            }
            RightCurlyBracket | RightSquareBracket => is_in_key = open.pop().is_none(),
            _ => {}
        }
    }
    if tables > limit {
        return Err(format!(
            "its {tables} tables go past the limit of {limit} for its length; write a large schema as JSON text"
        ));
    }
    Ok(())
}
