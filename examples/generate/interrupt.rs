//! Ctrl-C in a chat. During an answer it ends that answer, and at any other time it ends the program.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::Result;
use signal_hook::consts::SIGINT;
use signal_hook::flag;

/// The state of Ctrl-C. The default one listens to no signal, and so never ends an answer.
#[derive(Clone, Default)]
pub struct Interrupt {
    /// Whether the next Ctrl-C ends the program. That is false only during an answer, until its first Ctrl-C.
    pub ends_program: Arc<AtomicBool>,
}

impl Interrupt {
    pub fn on_ctrl_c() -> Result<Self> {
        let ends_program = Arc::new(AtomicBool::new(true));
        // The actions run in this order.
        flag::register_conditional_default(SIGINT, ends_program.clone())?;
        flag::register(SIGINT, ends_program.clone())?;
        Ok(Self { ends_program })
    }

    /// Runs `answer`, which gets a way to ask whether Ctrl-C has been pressed since it began.
    pub fn during<T>(&self, answer: impl FnOnce(&dyn Fn() -> bool) -> T) -> T {
        self.ends_program.store(false, SeqCst);
        let result = answer(&|| self.ends_program.load(SeqCst));
        self.ends_program.store(true, SeqCst);
        result
    }
}
