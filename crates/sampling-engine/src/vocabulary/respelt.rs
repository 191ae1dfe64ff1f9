//! The tokens that release fbf06a0 spelt differently, which its snapshots need in order to open.
//!
//! Only a `TokenizerVocabulary` has such tokens. A sampler may hold one behind any wrapper, and sees only the public
//! [`Vocabulary`](super::Vocabulary) trait. So each tokenizer lists its tokens here for as long as it lives, and a
//! snapshot finds the right list by its checksum.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

static LISTS: Mutex<Vec<Weak<Respelt>>> = Mutex::new(Vec::new());

fn lists() -> MutexGuard<'static, Vec<Weak<Respelt>>> {
    LISTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One tokenizer's tokens whose spelling has changed, by id.
#[derive(Default)]
pub(crate) struct Respelt(HashMap<u32, Spellings>);

struct Spellings {
    former: Vec<u8>,
    today: Vec<u8>,
}

#[cfg(feature = "tokenizers")]
impl Respelt {
    /// Adds a token, unless its two spellings are the same.
    pub(super) fn add(&mut self, id: u32, former: Vec<u8>, today: &[u8]) {
        if former != today {
            self.0.insert(id, Spellings { former, today: today.to_vec() });
        }
    }

    /// Lets snapshots find the list for as long as the result is kept.
    pub(super) fn publish(self) -> Arc<Self> {
        let list = Arc::new(self);
        let mut lists = lists();
        lists.retain(|list| list.strong_count() > 0);
        if !list.0.is_empty() {
            lists.push(Arc::downgrade(&list));
        }
        list
    }
}

impl Respelt {
    pub(crate) fn of_live_tokenizers() -> Vec<Arc<Self>> {
        lists().iter().filter_map(Weak::upgrade).collect()
    }

    /// The token's former bytes, if it has changed. A token that is not spelt `today` here is another tokenizer's.
    pub(crate) fn former_bytes(&self, id: u32, today: &[u8]) -> Option<&[u8]> {
        let spellings = self.0.get(&id).filter(|spellings| spellings.today == today)?;
        Some(&spellings.former)
    }
}
