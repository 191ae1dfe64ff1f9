//! Finding out whether any text meets several conditions at once.
//!
//! A grammar that offered a string or a key which no text fits would lead a model to a place with no way on.

use regex_syntax::hir::Hir;

use super::{Lengths, WorkLimit};

/// The texts that match all of `wanted` and none of `unwanted`, and whose number of characters is among `lengths`.
#[derive(Default)]
#[cfg_attr(not(feature = "guided"), allow(dead_code))]
pub(super) struct Texts<'a> {
    pub(super) wanted: Vec<&'a Hir>,
    pub(super) unwanted: Vec<&'a Hir>,
    pub(super) lengths: Lengths,
}

impl Texts<'_> {
    /// Returns false only if it is sure that there is no such text.
    pub(super) fn may_exist(&self, work: &mut WorkLimit) -> bool {
        if !self.lengths.are_possible() {
            return false;
        }
        let is_plain = match self.wanted[..] {
            [] => true,
            [only] => self.lengths.is_any() && only.properties().minimum_len().is_some(),
            _ => false,
        };
        (is_plain && self.unwanted.is_empty()) || self.search(work)
    }

    #[cfg(feature = "guided")]
    fn search(&self, work: &mut WorkLimit) -> bool {
        use llguidance::derivre::{RegexAst, RegexBuilder};

        /// The fuel that derivre may spend on one question.
        const FUEL: u64 = 20_000;
        /// This much of derivre's fuel, or this many bytes of expressions, count as one unit of work.
        const FUEL_PER_WORK: usize = 4;
        /// The work of setting a question up.
        const LEAST_WORK: usize = 32;
        /// The most bytes of expressions in one question. Parsing them takes a hundred times as much, and no fuel.
        const MOST_BYTES: usize = 64 << 10;

        if work.left_for_searches == 0 {
            return true;
        }
        let mut bytes = 0;
        let mut regex = |expression: &Hir| {
            let text = expression.to_string();
            bytes += text.len();
            RegexAst::Regex(text)
        };
        // derivre takes `u32::MAX` to mean that there is no upper limit.
        let most = self.lengths.most.map_or(u32::MAX, |most| most as u32);
        let character = RegexAst::Regex("(?s:.)".into());
        let mut parts = vec![RegexAst::Repeat(character.into(), self.lengths.fewest as u32, most)];
        parts.extend(self.wanted.iter().map(|wanted| regex(wanted)));
        parts.extend(self.unwanted.iter().map(|unwanted| RegexAst::Not(regex(unwanted).into())));

        if bytes > MOST_BYTES {
            work.left_for_searches = work.left_for_searches.saturating_sub(bytes / FUEL_PER_WORK);
            return true;
        }
        let mut builder = RegexBuilder::new();
        let all = builder.mk(&RegexAst::And(parts));
        let mut answer = all.and_then(|all| builder.to_regex_limited(all, FUEL)).ok();
        let fuel = answer.as_ref().map_or(FUEL, |regex| regex.cost()) as usize;
        work.left_for_searches =
            work.left_for_searches.saturating_sub(LEAST_WORK + (bytes + fuel) / FUEL_PER_WORK);
        answer.as_mut().is_none_or(|regex| !regex.always_empty())
    }

    /// A build with no grammars only checks values, which a condition that nothing meets does not disturb.
    #[cfg(not(feature = "guided"))]
    fn search(&self, _: &mut WorkLimit) -> bool {
        true
    }
}
