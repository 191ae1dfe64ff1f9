//! Compiling CUDA source for one card, with NVRTC.
//!
//! The result is the card's own machine code whenever NVRTC knows the card. PTX would leave the
//! last step to the driver, which refuses the PTX of a newer NVRTC than its own. The driver does
//! accept machine code from any NVRTC of its major version.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};

use candle_core::cuda::cudarc::driver::CudaContext;
use candle_core::cuda::cudarc::nvrtc::result::{self, NvrtcError};
use candle_core::cuda::cudarc::nvrtc::{Ptx, sys};

use super::source::CUDA_OPTIONS;

/// What NVRTC is to compile for. Each number is a compute capability, such as 90 for 9.0.
#[derive(Clone, Copy, Debug, PartialEq)]
enum CompileTarget {
    /// Machine code for exactly the card's architecture.
    MachineCode(i32),
    /// PTX for an older architecture, when the card is newer than NVRTC. The card's driver is then
    /// newer too, and so can read NVRTC's PTX.
    Ptx(i32),
}

impl CompileTarget {
    /// Chooses the target for a card. `known` lists the architectures that NVRTC can compile for.
    fn for_card(architecture: i32, known: &[i32]) -> Result<Self, String> {
        match known.iter().copied().filter(|&known| known <= architecture).max() {
            Some(nearest) if nearest == architecture => Ok(Self::MachineCode(nearest)),
            Some(nearest) => Ok(Self::Ptx(nearest)),
            None => Err(format!(
                "the card is an sm_{architecture}, but this NVRTC compiles only for {known:?}"
            )),
        }
    }

    /// Returns the option that asks NVRTC for this target.
    fn option(self) -> String {
        match self {
            Self::MachineCode(architecture) => format!("--gpu-architecture=sm_{architecture}"),
            Self::Ptx(architecture) => format!("--gpu-architecture=compute_{architecture}"),
        }
    }
}

/// Compiles `source` to a module that the card of `context` can load. cudarc calls the result `Ptx`
/// even when it holds machine code.
///
/// # Errors
///
/// Returns a message if the card cannot be queried or is too old for this NVRTC, if `source` holds
/// a NUL, or if NVRTC fails. For source that does not compile, the message includes the compiler's
/// log.
pub fn compile(context: &CudaContext, source: &str) -> Result<Ptx, String> {
    let (major, minor) = context.compute_capability().map_err(|error| error.to_string())?;
    let known = known_architectures().map_err(message)?;
    let target = CompileTarget::for_card(10 * major + minor, &known)?;
    let source = CString::new(source).map_err(|error| error.to_string())?;
    let program = Program(result::create_program(&source, None).map_err(message)?);

    let mut options = CUDA_OPTIONS.map(String::from).to_vec();
    options.push(target.option());
    // SAFETY: the program is alive, and so is its source, which is dropped after it.
    if let Err(error) = unsafe { result::compile_program(program.0, &options) } {
        return Err(format!("{}: {}", message(error), program.log().unwrap_or_default()));
    }
    program.output(target).map(Ptx::from_binary).map_err(message)
}

fn message(error: NvrtcError) -> String {
    format!("NVRTC: {error}")
}

/// Returns the compute capabilities that the installed NVRTC can compile for.
fn known_architectures() -> Result<Vec<i32>, NvrtcError> {
    let mut count = 0;
    // SAFETY: the call writes one number.
    unsafe { sys::nvrtcGetNumSupportedArchs(&mut count) }.result()?;
    let mut architectures = vec![0; count as usize];
    // SAFETY: the call writes as many numbers as the one above counted.
    unsafe { sys::nvrtcGetSupportedArchs(architectures.as_mut_ptr()) }.result()?;
    Ok(architectures)
}

/// An NVRTC program, which is destroyed on drop. cudarc's own wrapper is not used, because it gives
/// only PTX.
struct Program(sys::nvrtcProgram);

impl Program {
    /// Returns the compiler's errors and warnings.
    fn log(&self) -> Result<String, NvrtcError> {
        // SAFETY: the program is alive, and NVRTC ends the log with a NUL.
        unsafe {
            let log = result::get_program_log(self.0)?;
            Ok(CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned())
        }
    }

    /// Returns the compiled bytes, for the driver to load. PTX is text, and ends with a NUL.
    fn output(&self, target: CompileTarget) -> Result<Vec<u8>, NvrtcError> {
        let measure = match target {
            CompileTarget::MachineCode(_) => sys::nvrtcGetCUBINSize,
            CompileTarget::Ptx(_) => sys::nvrtcGetPTXSize,
        };
        let copy = match target {
            CompileTarget::MachineCode(_) => sys::nvrtcGetCUBIN,
            CompileTarget::Ptx(_) => sys::nvrtcGetPTX,
        };
        let mut length = 0;
        // SAFETY: the program is alive, and the call writes one number.
        unsafe { measure(self.0, &raw mut length) }.result()?;
        let mut bytes = vec![0u8; length];
        // SAFETY: the program is alive, and the call writes as many bytes as the one above counted.
        unsafe { copy(self.0, bytes.as_mut_ptr().cast()) }.result()?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: nothing uses the program after this. The call fails only for a null program.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_gets_its_own_machine_code_or_else_the_newest_ptx_that_it_can_run() {
        let known = [75, 80, 86, 90];
        assert_eq!(CompileTarget::for_card(86, &known), Ok(CompileTarget::MachineCode(86)));
        assert_eq!(CompileTarget::for_card(89, &known), Ok(CompileTarget::Ptx(86)));
        assert_eq!(CompileTarget::for_card(120, &known), Ok(CompileTarget::Ptx(90)));
        assert!(CompileTarget::for_card(70, &known).unwrap_err().contains("sm_70"));
    }

    #[test]
    fn a_fault_in_the_source_comes_with_the_compilers_words() {
        let error = compile(&CudaContext::new(0).unwrap(), "no_such_type x;").unwrap_err();
        assert!(error.starts_with("NVRTC: ") && error.contains("no_such_type"), "{error}");
    }
}
