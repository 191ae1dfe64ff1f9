//! Shaders. `translate.py` compiles each function to a library for the CPU, which is kept for later runs.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::{CStr, c_char, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use objc2::rc::Retained;
use objc2::runtime::{HasState, ProtocolObject, state_of};
use objc2_foundation::{NSError, NSString};

use crate::encoder::{Binding, Bindings};
use crate::products::Product;
use crate::{MTLDataType, MTLMathFloatingPointFunctions, MTLMathMode, MTLSize, Object, fault};

// The limits of Apple's GPUs.
pub(crate) const MOST_GROUP_THREADS: usize = 1024;
pub(crate) const THREADGROUP_BYTES: usize = 32 << 10;
const SIMD_WIDTH: usize = 32;

/// The functions of the sampler and of its benchmark. Any other counts as candle's.
const OUR_FUNCTIONS: [&str; 4] = ["summarise_rows", "finish_rows", "write_rows", "read_chunks"];

/// As `Dim` in common/grid.h.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Dim {
    x: u32,
    y: u32,
    pub(crate) z: u32,
}

impl Dim {
    pub(crate) fn of(size: MTLSize) -> Self {
        let side = |length: usize| u32::try_from(length).unwrap_or_else(|_| fault("a huge grid"));
        Self { x: side(size.width), y: side(size.height), z: side(size.depth) }
    }
}

/// As `Slot` in include/entry.h. The address is null if nothing is bound.
#[repr(C)]
pub(crate) struct Slot {
    address: *mut u8,
    bytes: usize,
}

impl Slot {
    fn of(binding: &Option<Binding>) -> Self {
        match binding {
            Some(Binding { memory, offset }) => {
                Self { address: memory.at(*offset, 0), bytes: memory.length - offset }
            }
            None => Self { address: std::ptr::null_mut(), bytes: 0 },
        }
    }
}

/// As `run_kernel` in include/entry.h. It returns null, or the reason why it could not finish.
type Entry = unsafe extern "C" fn(threads: Dim, group: Dim, slots: *const Slot) -> *const c_char;

/// Something that can be dispatched.
#[derive(Clone, Copy)]
pub(crate) enum Function {
    Compiled { entry: Entry, is_ours: bool },
    Product(Product),
}

impl Function {
    pub(crate) fn is_ours(self) -> bool {
        matches!(self, Self::Compiled { is_ours: true, .. })
    }

    pub(crate) fn run(self, threads: Dim, group: Dim, bindings: &Bindings) {
        let entry = match self {
            Self::Compiled { entry, .. } => entry,
            Self::Product(product) => return product.run((threads.z / group.z) as usize, bindings),
        };
        let slots = bindings.each_ref().map(Slot::of);
        // SAFETY: the slots are alive until it returns, and whoever bound them vouched for the shader.
        let reason = unsafe { entry(threads, group, slots.as_ptr()) };
        if !reason.is_null() {
            // SAFETY: a reason is a string literal of a library that is never unloaded.
            fault(unsafe { CStr::from_ptr(reason) }.to_string_lossy());
        }
    }
}

/// The values of a function's constants, by their indices. candle's are all flags.
type Constants = BTreeMap<usize, bool>;

#[derive(Hash)]
pub(crate) struct Library {
    source: String,
    has_fast_maths: bool,
}

impl Library {
    pub(crate) fn new(source: String, options: Option<&MTLCompileOptions>) -> Self {
        let has_fast_maths = options.is_none_or(|options| options.has_fast_maths.load(Relaxed));
        Self { source, has_fast_maths }
    }

    fn function(&self, name: &str, constants: &Constants) -> Result<Function, Box<dyn Error>> {
        if let Some(product) = Product::named(name) {
            return Ok(Function::Product(product));
        }
        let folder = std::env::var_os("STAND_IN_METAL").ok_or("run this through .ci/stand-in")?;
        let folder = PathBuf::from(folder);
        let mut hasher = DefaultHasher::new();
        (self, constants).hash(&mut hasher);
        let path = folder.join(format!("shaders/{name}-{:016x}.so", hasher.finish()));
        if !path.exists() {
            self.translate(name, constants, &folder, &path)?;
        }
        // SAFETY: `translate.py` made the library, which runs no code when it is loaded and has this function.
        let entry = unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(path)?));
            *library.get::<Entry>(b"run_kernel")?
        };
        Ok(Function::Compiled { entry, is_ours: OUR_FUNCTIONS.contains(&name) })
    }

    fn translate(
        &self,
        name: &str,
        constants: &Constants,
        folder: &Path,
        output: &Path,
    ) -> Result<(), Box<dyn Error>> {
        let mut command = Command::new("python3");
        command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../translate.py"));
        command.arg(name).arg(output).arg("--tools").arg(folder);
        if self.has_fast_maths {
            command.arg("--fast-maths");
        }
        for (index, value) in constants {
            command.arg(format!("--constant={index}={value}"));
        }
        let mut child = command.stdin(Stdio::piped()).spawn()?;
        child.stdin.take().ok_or("no pipe")?.write_all(self.source.as_bytes())?;
        if !child.wait()?.success() {
            return Err("it could not be translated".into());
        }
        Ok(())
    }
}

/// A shader's source.
pub trait MTLLibrary: HasState {
    /// Compiles a function. `None` has no room for the reason, so that goes to standard error.
    fn newFunctionWithName(&self, name: &NSString) -> Option<Object<dyn MTLFunction>> {
        let no_constants = MTLFunctionConstantValues::new();
        let function = self.newFunctionWithName_constantValues_error(name, &no_constants);
        function.inspect_err(|error| eprintln!("{}", **error)).ok()
    }

    /// Compiles a function, with values for its constants.
    fn newFunctionWithName_constantValues_error(
        &self,
        name: &NSString,
        constants: &MTLFunctionConstantValues,
    ) -> Result<Object<dyn MTLFunction>, Retained<NSError>> {
        let constants = constants.0.lock().expect("nothing panics under this lock");
        match state_of::<Library>(self).function(&name.to_string(), &constants) {
            Ok(function) => Ok(ProtocolObject::new(function)),
            Err(error) => Err(NSError::with_message(&format!("stand-in Metal: {name}: {error}"))),
        }
    }
}

impl MTLLibrary for ProtocolObject<dyn MTLLibrary> {}

/// A compiled function.
pub trait MTLFunction {}

/// A function that is ready to be dispatched.
pub trait MTLComputePipelineState {
    /// The most that Apple's GPUs allow. A real pipeline that needs many registers gets fewer.
    fn maxTotalThreadsPerThreadgroup(&self) -> usize {
        MOST_GROUP_THREADS
    }

    /// The lanes of a SIMD group.
    fn threadExecutionWidth(&self) -> usize {
        SIMD_WIDTH
    }
}

impl MTLComputePipelineState for ProtocolObject<dyn MTLComputePipelineState> {}

/// The compiler's settings.
pub struct MTLCompileOptions {
    has_fast_maths: AtomicBool,
}

impl MTLCompileOptions {
    /// Metal's default, which is fast maths.
    pub fn new() -> Retained<Self> {
        Retained::new(Self { has_fast_maths: true.into() })
    }

    /// Turns fast maths on or off.
    #[deprecated = "as in the real crate, so that callers get the same warnings"]
    pub fn setFastMathEnabled(&self, is_enabled: bool) {
        self.has_fast_maths.store(is_enabled, Relaxed);
    }

    /// Turns fast maths on or off. The stand-in takes relaxed maths as off.
    pub fn setMathMode(&self, mode: MTLMathMode) {
        self.has_fast_maths.store(mode == MTLMathMode::Fast, Relaxed);
    }

    /// Does nothing, as both sets of functions are the C library's here.
    pub fn setMathFloatingPointFunctions(&self, _: MTLMathFloatingPointFunctions) {}
}

/// Values for a function's constants.
pub struct MTLFunctionConstantValues(Mutex<Constants>);

impl MTLFunctionConstantValues {
    /// With no values.
    pub fn new() -> Retained<Self> {
        Retained::new(Self(Mutex::default()))
    }

    /// Sets one constant, which must be a flag.
    ///
    /// # Safety
    ///
    /// `value` points to a value of the type `kind`.
    pub unsafe fn setConstantValue_type_atIndex(
        &self,
        value: NonNull<c_void>,
        kind: MTLDataType,
        index: usize,
    ) {
        if kind != MTLDataType::Bool {
            fault("a function constant that is not a flag");
        }
        // SAFETY: the caller vouches for the type.
        let flag = unsafe { value.cast::<bool>().read() };
        self.0.lock().expect("nothing panics under this lock").insert(index, flag);
    }
}
