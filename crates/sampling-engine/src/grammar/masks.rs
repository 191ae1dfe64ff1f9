//! Finding the tokens that a parser allows, by walking a trie of the vocabulary under a [`Meter`].

use std::sync::{Arc, Mutex};

use llguidance::TokenParser;
use llguidance::api::StopReason;
use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::toktrie::{SimpleVob, TokTrie};

use super::index::{Index, Slice};
use super::locked;
use super::parser::short_message;
use super::walk::{Meter, Walk};

/// The lexer's fuel for the question whether a terminal takes all the tokens of a slice.
const SLICE_FUEL: u64 = 1000;

/// Which bytes the tokens of a mask have.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Within,
    /// At the start of a text, the decoder may drop a token's leading space.
    TextStart,
}

/// What llguidance calls back to make one mask.
struct MaskMaker {
    index: Arc<Index>,
    place: Place,
    meter: Mutex<Meter>,
}

/// Returns the tokens of the index that `parser` allows next. The call fails if that exhausts `meter`.
pub(super) fn allowed_tokens(
    parser: &mut TokenParser,
    index: &Arc<Index>,
    place: Place,
    meter: &mut Meter,
) -> Result<SimpleVob, String> {
    let lent_meter = Mutex::new(std::mem::replace(meter, Meter::new(0)));
    let maker = Arc::new(MaskMaker { index: index.clone(), place, meter: lent_meter });
    let mask = match place {
        Place::Within => {
            parser.bias_computer = maker.clone();
            parser.compute_mask().map_err(|error| match parser.stop_reason() {
                StopReason::NoExtensionBias => "it allows no token here".into(),
                _ => short_message(error),
            })
        }
        Place::TextStart => {
            // llguidance's cached mask does not record which trie it came from, so the cache is cleared
            // both before and after.
            parser.invalidate_bias_cache();
            let mask = parser.parser.compute_bias(&*maker, b"");
            parser.invalidate_bias_cache();
            parser.parser.get_error().map_or(Ok(mask), |error| Err(error.message()))
        }
    };
    std::mem::swap(meter, &mut locked(&maker.meter));
    meter.check()?;
    mask
}

impl MaskMaker {
    /// Returns the largest slice all of whose tokens a terminal can go on with.
    fn allowed_slice(&self, parser: &mut ParserRecognizer<'_>) -> Option<&Slice> {
        let state = parser.lexer_state();
        let lexer = parser.lexer_mut();
        if self.place == Place::TextStart || !lexer.subsume_possible(state) {
            return None;
        }
        let mut numbers = 0..self.index.slices.len();
        let is_allowed =
            |&number: &usize| lexer.check_subsume(state, number, SLICE_FUEL, None).unwrap_or(false);
        numbers.find(is_allowed).map(|number| &self.index.slices[number])
    }
}

impl BiasComputer for MaskMaker {
    fn compute_bias(&self, parser: &mut ParserRecognizer<'_>, start: &[u8]) -> SimpleVob {
        let slice = if start.is_empty() { self.allowed_slice(parser) } else { None };
        let (mut mask, trie) = match slice {
            Some(slice) => (slice.members.clone(), &slice.others),
            None => (self.trie().alloc_token_set(), self.trie()),
        };
        trie.add_bias(&mut Walk::new(parser, &mut locked(&self.meter)), &mut mask, start);
        mask
    }

    fn trie(&self) -> &TokTrie {
        match self.place {
            Place::Within => self.index.factory.tok_env().tok_trie(),
            Place::TextStart => self.index.text_start_trie(),
        }
    }
}
