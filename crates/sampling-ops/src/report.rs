//! What a job can find out besides its token.

/// What a job wants to know about its token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wants<'a> {
    /// Its logprob in the model's own distribution.
    pub raw_logprob: bool,
    /// Its logprob after the masks and the steps that precede truncation.
    pub untruncated_logprob: bool,
    /// Its value and rank, among other tokens'.
    pub listing: Option<Listing<'a>>,
}

/// Which values to list.
#[derive(Clone, Copy, Debug)]
pub struct Listing<'a> {
    /// The row that they come from.
    pub view: View,
    /// Whether they are logprobs, and not logits.
    pub is_normalized: bool,
    /// How many ranks, at most the vocabulary size.
    pub top: usize,
    /// Further tokens, all in the vocabulary.
    pub named: &'a [u32],
}

/// A form of a job's row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum View {
    /// The model's own logits. Each rescaling is off at 1, and is off unless normalised.
    Raw {
        /// Divides them.
        temperature: f32,
        /// Then removes the tokens outside this nucleus.
        top_p: f32,
    },
    /// What the token was drawn from, or what reached a greedy choice.
    Processed,
}

impl View {
    /// The model's own logits, with no rescaling.
    pub const RAW: Self = Self::Raw { temperature: 1.0, top_p: 1.0 };
}

/// The answer to a [`Listing`]. A removed token's value is −∞.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    /// The value of the job's token.
    pub value: f32,
    /// How many tokens have at least that value.
    pub rank: u32,
    /// The first ranks that survive, in order.
    pub top: Vec<(u32, f32)>,
    /// The named tokens, in the order asked for.
    pub named: Vec<(u32, f32)>,
}
