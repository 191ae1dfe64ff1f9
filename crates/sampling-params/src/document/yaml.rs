//! Reading YAML, within limits on how far its aliases and merges can expand a short text.

use serde::de::DeserializeSeed;
use serde_saphyr::granit_parser::{Event, Parser};

use super::syntax;
use super::tree::{DocumentBudget, MAX_BYTES, MAX_DEPTH, MAX_VALUES};
use super::value::Value;
use crate::ParamsError;

/// The keys and values that a document can expand to, however short it is.
const BASE_VALUES: usize = 1 << 13;
/// The further keys and values that each byte of a document allows.
const VALUES_PER_BYTE: usize = 2;
/// The bytes of text that a document can expand to, however short it is.
const BASE_TEXT_BYTES: usize = 1 << 18;
/// The further bytes of text that each byte of a document allows.
const TEXT_BYTES_PER_BYTE: usize = 64;
/// The most merges (`<<`) that can be inside each other.
const MOST_NESTED_MERGES: usize = 2;

pub(super) fn read(text: &str) -> Result<Value, ParamsError> {
    check_nesting(text).map_err(syntax("YAML"))?;
    let most_values = (BASE_VALUES + VALUES_PER_BYTE * text.len()).min(MAX_VALUES);
    let most_bytes = (BASE_TEXT_BYTES + TEXT_BYTES_PER_BYTE * text.len()).min(MAX_BYTES);
    let options = parser_options(most_values);
    let value = serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
        DocumentBudget::new(most_values, most_bytes).tree().deserialize(yaml)
    });
    value.map_err(syntax("YAML"))
}

/// Returns the parser's options for a document that can expand to `most_values` keys and values.
fn parser_options(most_values: usize) -> serde_saphyr::Options {
    let mut options = serde_saphyr::Options::default();
    // Documents are YAML 1.2, in which `no` is text.
    options.strict_booleans = true;
    // Infinities must get through, because `-.inf` is a valid bias.
    options.non_finite_float_policy = serde_saphyr::options::NonFiniteFloatPolicy::PassThrough;
    // A snippet would quote the faulty line, which can hold a watermark's key.
    options.with_snippet = false;
    if let Some(limits) = &mut options.budget {
        // The parser's default limits would refuse a list of every token id.
        limits.max_nodes = 2 * most_values;
        limits.max_events = 4 * most_values;
        // Each anchor keeps a copy of all that is inside it.
        limits.max_recorded_anchor_events = limits.max_recorded_anchor_events.min(most_values / 2);
    }
    options
}

/// A list or a map that has started and not yet ended.
struct OpenCollection {
    is_map: bool,
    /// The number of complete nodes in the collection so far. A map's keys and values each count.
    nodes: usize,
    /// Whether the latest node is the key `<<`, so that the next node is merged into this map.
    is_merging: bool,
}

impl OpenCollection {
    fn expects_key(&self) -> bool {
        self.is_map && self.nodes.is_multiple_of(2)
    }
}

/// Refuses a key that is a list or a map, and merges that are nested too deeply.
///
/// The parser holds a copy of such a key, or of a merged map, for each level that it is inside. That
/// takes far more memory than the text does, and the parser has no limit of its own for it. So this
/// check runs first, and streams over the parser's events with a stack of the open collections.
///
/// A document that is malformed, or nested past [`MAX_DEPTH`], is left for the real reading to
/// report.
fn check_nesting(text: &str) -> Result<(), String> {
    let mut open: Vec<OpenCollection> = Vec::new();
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        match &event {
            Event::MappingStart { .. } | Event::SequenceStart { .. } => {
                check_new_collection(&open, span.start.line())?;
                if open.len() > MAX_DEPTH {
                    break;
                }
                let is_map = matches!(event, Event::MappingStart { .. });
                open.push(OpenCollection { is_map, nodes: 0, is_merging: false });
            }
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } => {
                open.pop();
                count_node(&mut open, &event);
            }
            Event::Scalar { .. } | Event::Alias { .. } => count_node(&mut open, &event),
            _ => {}
        }
    }
    Ok(())
}

/// Checks that a list or a map may start at `line`, inside the collections that are `open`.
fn check_new_collection(open: &[OpenCollection], line: usize) -> Result<(), String> {
    if open.last().is_some_and(OpenCollection::expects_key) {
        return Err(format!("the key at line {line} is a list or a map, and not a name"));
    }
    let merges = open.iter().filter(|collection| collection.is_merging).count();
    if merges > MOST_NESTED_MERGES {
        return Err(format!("merges at line {line} nest past the limit of {MOST_NESTED_MERGES}"));
    }
    Ok(())
}

/// Counts the node that `event` completes towards the innermost open collection.
fn count_node(open: &mut [OpenCollection], event: &Event<'_>) {
    if let Some(parent) = open.last_mut() {
        let is_merge_key = matches!(event, Event::Scalar { value, .. } if value == "<<");
        parent.is_merging = parent.expects_key() && is_merge_key;
        parent.nodes += 1;
    }
}
