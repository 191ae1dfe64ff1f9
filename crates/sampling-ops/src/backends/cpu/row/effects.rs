//! The [effects](Effect) and the repair of invalid values, on a row in either of its two forms.

use super::super::rank::{Key, Rank};
use super::Row;
use crate::BLOCK;
use crate::noise::Tournament;
use crate::program::{Effect, Normalizer, is_allowed};
use crate::simd::{self, saturate};

impl Row<'_> {
    /// Applies an effect, and returns the token if the effect draws one. `second_row` is the job's, just scanned.
    pub(crate) fn apply(
        &mut self,
        effect: &Effect,
        second_row: Option<&mut Row<'_>>,
    ) -> Option<u32> {
        match effect {
            Effect::Guide { scale } => {
                let Some(unconditional) = second_row else {
                    unreachable!("the engine refuses guidance without a second row");
                };
                self.guide(unconditional, *scale);
            }
            Effect::KeepRanges([first, second]) => {
                self.keep_ids(|id| first.contains(&id) || second.contains(&id));
            }
            Effect::PreferFrom(first) => self.prefer_from(*first),
            Effect::Favour { green, bias } => green.with_bitmask(|words| {
                // A product in place of a branch, which could not be predicted for a random set.
                self.map_with_ids(|id, logit| {
                    saturate(logit + bias * f32::from(is_allowed(Some(words), id)))
                });
            }),
            Effect::Tournament { tournament, context_hash } => {
                self.play_tournament(tournament, *context_hash);
            }
            Effect::DrawKeyed(noise) => {
                let list = self.list_all();
                return Some(noise.winner(&list.ids, &list.logits));
            }
        }
        None
    }

    /// Turns NaN into 0, and an infinity into the nearest finite number.
    pub(crate) fn repair(&mut self) {
        self.map_every_token(|logit| if logit.is_nan() { 0.0 } else { saturate(logit) });
    }

    /// Changes every logit of a row that has not been masked yet, NaN and −∞ included.
    #[inline(never)]
    pub(crate) fn map_every_token(&mut self, change: impl Fn(f32) -> f32) {
        let Some(blocks) = &mut self.blocks else {
            unreachable!("a row becomes a list only at its masks");
        };
        blocks.rewrite_every_token(change);
    }

    /// Sets the row to u + `scale` · (c − u), where c and u are the logprobs of the two rows. Where either is −∞,
    /// the token keeps c.
    pub(crate) fn guide(&mut self, unconditional: &mut Row<'_>, scale: f32) {
        let own_normalizer = self.normalizer();
        let other_normalizer = unconditional.normalizer();
        let (Some(own), Some(other)) = (&mut self.blocks, &unconditional.blocks) else {
            unreachable!("a row becomes a list only at its masks");
        };
        own.combine(other, move |own_logit, other_logit| {
            let c = own_normalizer.apply(own_logit);
            let u = other_normalizer.apply(other_logit);
            let guided = saturate(u + scale * (c - u));
            // `|` in place of `||` leaves no branch, so the loop becomes vector code.
            if (c == f32::NEG_INFINITY) | (u == f32::NEG_INFINITY) { c } else { guided }
        });
    }

    /// Resolves the row's infinities, and gives what then turns its logits into logprobs.
    fn normalizer(&mut self) -> Normalizer {
        let max = self.resolve_infinities();
        Normalizer::new(max, || self.quick_mass())
    }

    /// Removes the tokens below `first`, if the others together are likelier than each one of them.
    fn prefer_from(&mut self, first: u32) {
        let mut best_below = f32::MIN;
        self.visit_split_at(first, |below, _| {
            best_below = best_below.max(simd::max(self.level, below));
        });
        // The best token below `first` weighs 1.
        let mut weight = 0.0;
        self.visit_split_at(first, |_, from_first| {
            for &logit in from_first {
                // Two logits of +∞ tie, though their difference is NaN.
                let is_tie = logit == best_below;
                weight +=
                    if is_tie { 1.0 } else { (f64::from(logit) - f64::from(best_below)).exp() };
            }
        });
        if weight > 1.0 {
            self.keep_ids(|id| id >= first);
        }
    }

    /// Visits the survivors' logits a run at a time, each run split into the tokens below `id` and the others.
    /// A run can hold −∞ for removed tokens too.
    fn visit_split_at(&self, id: u32, mut visit: impl FnMut(&[f32], &[f32])) {
        match &self.blocks {
            Some(blocks) => blocks.visit_from(f32::MIN, |block, logits| {
                let (below, rest) =
                    logits.split_at((id as usize).saturating_sub(block * BLOCK).min(BLOCK));
                visit(below, rest);
            }),
            None => {
                let count = self.list.ids.partition_point(|&other| other < id);
                let (below, rest) = self.list.logits.split_at(count);
                visit(below, rest);
            }
        }
    }

    /// Plays one round for each key. In a round, a token's probability is multiplied by its bit plus the probability
    /// of all the tokens whose bit is 0, which leaves the sum at 1. The logits become the final logprobs.
    fn play_tournament(&mut self, tournament: &Tournament, context_hash: i64) {
        struct Player {
            hash: i64,
            weight: f64,
            /// The token's bit in the current round.
            bit: f64,
        }

        self.list_all();
        let max = self.max();
        let player = |(&id, &logit): (&u32, &f32)| Player {
            hash: Tournament::token_hash(context_hash, id),
            weight: f64::from((logit - max).exp()),
            bit: 0.0,
        };
        let mut players: Vec<Player> =
            self.list.ids.iter().zip(&self.list.logits).map(player).collect();
        // The mass is summed again for each round, because its rounding would otherwise grow by half in every one.
        let mass_of = |players: &[Player]| players.iter().map(|player| player.weight).sum::<f64>();

        for &key in tournament.keys() {
            for player in &mut players {
                player.bit = tournament.bit(player.hash, key).into();
            }
            let losing_weight: f64 =
                players.iter().map(|player| player.weight * (1.0 - player.bit)).sum();
            let losing_share = losing_weight / mass_of(&players);
            for player in &mut players {
                player.weight *= player.bit + losing_share;
            }
        }
        let mass = mass_of(&players);
        for (logit, player) in self.list.logits.iter_mut().zip(players) {
            // A token whose probability has reached 0 stays a survivor.
            *logit = ((player.weight / mass).ln() as f32).max(f32::MIN);
        }
    }

    fn keep_ids(&mut self, is_kept: impl Fn(u32) -> bool) {
        self.map_with_ids(|id, logit| if is_kept(id) { logit } else { f32::NEG_INFINITY });
    }

    /// Gives each survivor the logit that `change` makes from its id and its logit. −∞ removes the token.
    fn map_with_ids(&mut self, change: impl Fn(u32, f32) -> f32) {
        let Some(blocks) = &mut self.blocks else {
            for (&id, logit) in self.list.ids.iter().zip(&mut self.list.logits) {
                *logit = change(id, *logit);
            }
            self.list.keep_through(self.level, Key::Logit, Rank::last_with(f32::MIN));
            return;
        };
        blocks.rewrite_blocks(f32::MIN, |block, logits, output| {
            let ids = (block * BLOCK) as u32..;
            for ((output, &logit), id) in output.iter_mut().zip(logits).zip(ids) {
                *output = if logit == f32::NEG_INFINITY { logit } else { change(id, logit) };
            }
        });
    }
}
