//! Free text as runs of harmless characters between *false starts*, which begin like an excluded text and then turn away.
//!
//! In its usual form, free text is one terminal together with the trigger that ends it. The lexer then follows each
//! trigger's terminal through all of the text, and each of those excludes all the triggers, which is quadratic. In this
//! form the text is written once, whichever trigger comes after it.

use std::collections::BTreeSet;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use crate::grammar::rules::{Node, NodeId, Rules, Times};

/// The most bytes in an excluded text. Writing the false starts recurses over them.
const LONGEST_EXCLUDED: usize = 200;

fn none_of(characters: impl IntoIterator<Item = char>) -> Node {
    let mut class =
        ClassUnicode::new(characters.into_iter().map(|it| ClassUnicodeRange::new(it, it)));
    class.negate();
    Node::Class(class)
}

impl Rules<'_> {
    /// Returns a node that matches any text that holds none of `excluded`. Any of them can follow that text, and is then
    /// the first to occur.
    ///
    /// The result is `None` if the excluded texts could overlap, as when one has the first character of another inside it.
    pub(super) fn text_with_false_starts(
        &mut self,
        excluded: &[&str],
    ) -> Result<Option<NodeId>, String> {
        let excluded: BTreeSet<&str> =
            excluded.iter().copied().filter(|it| !it.is_empty()).collect();
        let excluded = Vec::from_iter(excluded);
        let firsts: BTreeSet<char> =
            excluded.iter().filter_map(|text| text.chars().next()).collect();
        let could_overlap = |text: &&str| text.chars().skip(1).any(|later| firsts.contains(&later));
        if excluded.iter().any(|text| text.len() > LONGEST_EXCLUDED || could_overlap(text))
            || excluded.windows(2).any(|pair| pair[1].starts_with(pair[0]))
        {
            return Ok(None);
        }
        let harmless = self.add(none_of(firsts.iter().copied()));
        let run = self.repeat(harmless, Times::ZERO_OR_MORE);
        let false_starts = self.false_starts(&excluded, &firsts, run)?;
        let false_start = self.choice(false_starts);
        let later = self.repeat(false_start, Times::ZERO_OR_MORE);
        Ok(Some(self.sequence([run, later])))
    }

    /// Returns a node for each first character of `rests`, which are the sorted ends of the excluded texts that have some
    /// start in common. The node matches that character, and then any way not to complete one of them.
    fn false_starts(
        &mut self,
        rests: &[&str],
        firsts: &BTreeSet<char>,
        run: NodeId,
    ) -> Result<Vec<NodeId>, String> {
        self.allowance.check_room_for(0)?;
        let mut options = Vec::new();
        for group in rests.chunk_by(|left, right| left.chars().next() == right.chars().next()) {
            let Some(character) = group[0].chars().next() else { continue };
            let rests: Vec<&str> = group.iter().map(|rest| &rest[character.len_utf8()..]).collect();
            if rests[0].is_empty() {
                continue;
            }
            let next_characters = rests.iter().filter_map(|rest| rest.chars().next());
            let turning_away = self.add(none_of(next_characters.chain(firsts.iter().copied())));
            let mut ways_on = self.false_starts(&rests, firsts, run)?;
            ways_on.extend([self.sequence([turning_away, run]), self.sequence([])]);
            let parts = [self.text(character.encode_utf8(&mut [0; 4])), self.choice(ways_on)];
            options.push(self.sequence(parts));
        }
        Ok(options)
    }
}
