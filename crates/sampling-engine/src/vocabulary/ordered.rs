//! Tokens in the order of their bytes, for finding those that start in some way.

/// Some of a table's tokens, sorted by their bytes. None of them is empty. The table keeps the bytes, so each
/// search is given a function `bytes_of` that looks them up.
pub(super) struct Ordered {
    ids: Vec<u32>,
    /// For each byte, where the tokens that start with it begin in `ids`. A last entry has the length of `ids`.
    starts: Vec<usize>,
}

impl Ordered {
    /// Sorts `tokens`, which are ids with their bytes.
    pub(super) fn new<'t>(tokens: impl Iterator<Item = (u32, &'t [u8])>) -> Self {
        let mut tokens: Vec<(u32, &[u8])> = tokens.filter(|(_, bytes)| !bytes.is_empty()).collect();
        tokens.sort_unstable_by_key(|&(id, bytes)| (bytes, id));
        let start_of =
            |byte: usize| tokens.partition_point(|(_, bytes)| usize::from(bytes[0]) < byte);
        Self {
            starts: (0..=256).map(start_of).collect(),
            ids: tokens.iter().map(|&(id, _)| id).collect(),
        }
    }

    fn starting_with(&self, byte: u8) -> &[u32] {
        &self.ids[self.starts[usize::from(byte)]..self.starts[usize::from(byte) + 1]]
    }

    /// Returns the longest of the tokens that `text` starts with.
    pub(super) fn longest_start_of<'t>(
        &self,
        bytes_of: impl Fn(u32) -> &'t [u8],
        text: &[u8],
    ) -> Option<u32> {
        let mut longest = None;
        let mut ids = self.starting_with(*text.first()?);
        for len in 1..=text.len() {
            let head = |&id: &u32| bytes_of(id).get(len - 1).copied();
            ids = &ids[ids.partition_point(|id| head(id) < Some(text[len - 1]))..];
            ids = &ids[..ids.partition_point(|id| head(id) == Some(text[len - 1]))];
            let Some(&shortest) = ids.first() else { break };
            if bytes_of(shortest).len() == len {
                longest = Some(shortest);
            }
        }
        longest
    }

    /// Calls `visit` with each text that a token starts with, shortest first, and with the tokens that are exactly that
    /// text. If it returns false, no longer text that starts with that one is visited.
    pub(super) fn walk<'t>(
        &self,
        bytes_of: impl Fn(u32) -> &'t [u8],
        mut visit: impl FnMut(&[u8], &[u32]) -> bool,
    ) {
        // Each entry has the tokens that share a text, which has been visited, and are longer than it.
        let mut unvisited: Vec<(&[u32], usize)> = Vec::new();
        for byte in 0..=u8::MAX {
            let ids = self.starting_with(byte);
            if !ids.is_empty() {
                unvisited.extend(visit_shared(&bytes_of, ids, &[byte], &mut visit));
            }
            while let Some((ids, shared_len)) = unvisited.pop() {
                let text = &bytes_of(ids[0])[..=shared_len];
                let count = ids.partition_point(|&id| bytes_of(id)[shared_len] == text[shared_len]);
                if count < ids.len() {
                    unvisited.push((&ids[count..], shared_len));
                }
                unvisited.extend(visit_shared(&bytes_of, &ids[..count], text, &mut visit));
            }
        }
    }
}

/// Visits a `text` that all of `ids` start with. Returns the longer ones among them with the text's length, if the walk
/// is to go on into them.
fn visit_shared<'a, 't>(
    bytes_of: impl Fn(u32) -> &'t [u8],
    ids: &'a [u32],
    text: &[u8],
    visit: &mut impl FnMut(&[u8], &[u32]) -> bool,
) -> Option<(&'a [u32], usize)> {
    let exact_count = ids.iter().take_while(|&&id| bytes_of(id).len() == text.len()).count();
    let (exact, longer) = ids.split_at(exact_count);
    (visit(text, exact) && !longer.is_empty()).then_some((longer, text.len()))
}
