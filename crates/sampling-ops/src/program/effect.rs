//! Effects: the primitives of the settings that are no stage, such as guidance and the watermarks.
//!
//! The engine works out each draw's effects from the history, and lists them in the [job](super::Job). An effect's
//! [`Phase`] puts it at its place in the program. Each back end says which [`Primitive`]s it runs, so a new effect
//! needs code only in the back ends that are to run it.

use std::ops::Range;
use std::sync::Arc;

use crate::noise::{GreenSet, KeyedNoise, Tournament};

/// What one setting does to one draw. It has no `Debug`, because a watermark's effect would give its key away.
#[derive(Clone)]
pub enum Effect {
    /// Replaces the row with u + scale · (c − u), where c is its log-softmax and u is that of the job's second row.
    Guide {
        /// How many times its distance from u each logprob ends up.
        scale: f32,
    },
    /// Removes the tokens whose ids are in neither range.
    KeepRanges([Range<u32>; 2]),
    /// Removes the tokens below this id, if the others together are likelier than each one of them.
    PreferFrom(u32),
    /// Adds a bias to the green tokens.
    Favour {
        /// The tokens that get the bias.
        green: GreenSet,
        /// A finite amount.
        bias: f32,
    },
    /// Moves probability to the winners of each round of a tournament, and leaves logprobs in the row.
    Tournament {
        /// The keys and the table of bits.
        tournament: Arc<Tournament>,
        /// The hash of this position's context.
        context_hash: i64,
    },
    /// Draws with this noise in place of the job's own.
    DrawKeyed(KeyedNoise),
}

/// Where in a job's program an effect runs. The phases are in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// On the model's own logits, before the repair of invalid values and before the masks.
    Start,
    /// After the penalties with which the job's steps begin.
    AfterPenalties,
    /// After every stage but a greedy choice, and before a selector.
    AfterStages,
    /// In place of the draw.
    Draw,
}

/// A kind of primitive, by which a back end says what it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Primitive {
    /// Any of the primitives that every back end runs: those of the masks, the stages, the selectors and logprobs.
    Common,
    /// Taking the log-softmax of a whole row, as a beam does.
    Normalize,
    /// Replacing NaN and the infinities with finite numbers.
    Repair,
    /// Reporting a row's entropy.
    ReportEntropy,
    /// Reporting the ids of a row's survivors.
    ListSurvivors,
    /// Reporting the row that a token was drawn from, beside that token.
    KeepRow,
    /// Calling a closure of the caller's.
    Custom,
    /// [`Effect::Guide`].
    Guide,
    /// [`Effect::KeepRanges`].
    KeepRanges,
    /// [`Effect::PreferFrom`].
    PreferFrom,
    /// [`Effect::Favour`].
    Favour,
    /// [`Effect::Tournament`].
    Tournament,
    /// [`Effect::DrawKeyed`].
    DrawKeyed,
}

impl Effect {
    pub(crate) fn primitive(&self) -> Primitive {
        match self {
            Self::Guide { .. } => Primitive::Guide,
            Self::KeepRanges(_) => Primitive::KeepRanges,
            Self::PreferFrom(_) => Primitive::PreferFrom,
            Self::Favour { .. } => Primitive::Favour,
            Self::Tournament { .. } => Primitive::Tournament,
            Self::DrawKeyed(_) => Primitive::DrawKeyed,
        }
    }

    /// Where in a program it runs.
    pub fn phase(&self) -> Phase {
        match self {
            Self::Guide { .. } => Phase::Start,
            Self::KeepRanges(_) | Self::PreferFrom(_) => Phase::AfterPenalties,
            Self::Favour { .. } | Self::Tournament { .. } => Phase::AfterStages,
            Self::DrawKeyed(_) => Phase::Draw,
        }
    }

    /// Appends the effect's values. The ranks of a sharded sampler compare a checksum of these words, to find a
    /// request that has other settings on one of them.
    pub(crate) fn write_words(&self, words: &mut Vec<u32>) {
        match self {
            Self::Guide { scale } => words.push(scale.to_bits()),
            Self::KeepRanges(ranges) => {
                for range in ranges {
                    words.extend([range.start, range.end]);
                }
            }
            Self::PreferFrom(first) => words.push(*first),
            Self::Favour { green, bias } => {
                words.extend(green.words());
                words.push(bias.to_bits());
            }
            Self::Tournament { tournament, context_hash } => {
                tournament.write_words(*context_hash, words);
            }
            Self::DrawKeyed(noise) => words.extend(noise.words()),
        }
    }
}
