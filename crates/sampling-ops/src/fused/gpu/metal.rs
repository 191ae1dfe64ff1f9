//! The kernel on Metal, queued on candle's own encoder.

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CustomOp1, DType, Error, Layout, MetalDevice, MetalStorage, Result, Shape, Tensor,
};
use candle_metal_kernels::metal::{ComputeCommandEncoder, ComputePipeline};
use objc2_metal::{MTLCompileOptions, MTLSize};

use super::source::METAL_SOURCE;
use super::{Kernel, Launch};
use crate::batch::BLOCK;

pub(super) struct Metal(ComputePipeline);

impl Metal {
    pub(super) fn compile(device: &MetalDevice) -> Result<Self> {
        let (options, device) = (MTLCompileOptions::new(), device.metal_device());
        #[expect(deprecated, reason = "its replacement needs macOS 15")]
        options.setFastMathEnabled(false);
        let library =
            device.new_library_with_source(METAL_SOURCE, Some(&options)).map_err(Error::wrap)?;
        let function = library.get_function("sample_rows", None).map_err(Error::wrap)?;
        let pipeline =
            device.new_compute_pipeline_state_with_function(&function).map_err(Error::wrap)?;
        match pipeline.max_total_threads_per_threadgroup() {
            BLOCK.. => Ok(Self(pipeline)),
            threads => candle_core::bail!(
                "it needs groups of {BLOCK} threads, and the device allows {threads}"
            ),
        }
    }
}

impl Kernel for Metal {
    fn launch(&self, launch: &Launch) -> Result<Tensor> {
        launch.logits.apply_op1_no_bwd(&MetalOp(self, launch))
    }
}

struct MetalOp<'a>(&'a Metal, &'a Launch);

impl CustomOp1 for MetalOp<'_> {
    fn name(&self) -> &'static str {
        "fused-sampling"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        candle_core::bail!("the Metal kernel needs logits on Metal")
    }

    fn metal_fwd(&self, logits: &MetalStorage, _: &Layout) -> Result<(MetalStorage, Shape)> {
        let (Self(Metal(pipeline), launch), device) = (self, logits.device());
        let words = device.new_buffer_with_data(&launch.words)?;
        let scratch = device.new_buffer(launch.scratch_len, DType::F32, "sampling scratch")?;
        let output = device.new_buffer(launch.output_len, DType::F32, "sampling output")?;

        let commands = device.command_encoder()?;
        let encoder: &ComputeCommandEncoder = commands.as_ref();
        encoder.set_compute_pipeline_state(pipeline);
        encoder.set_input_buffer(0, Some(logits.buffer()), 0);
        encoder.set_input_buffer(1, Some(&words), 0);
        // candle places its barriers by which buffers are outputs.
        encoder.set_output_buffer(2, Some(&scratch), 0);
        encoder.set_output_buffer(3, Some(&output), 0);
        let line = |width: usize| MTLSize { width, height: 1, depth: 1 };
        encoder.dispatch_thread_groups(line(launch.groups), line(BLOCK));
        Ok((
            MetalStorage::new(output, device.clone(), launch.output_len, DType::F32),
            launch.output_len.into(),
        ))
    }
}
