//! The memory, streams and kernels with which a worker tests the libraries. `kernels/cuda/tune.cuh` has the kernels.

use std::ffi::{CStr, c_void};
use std::ptr::{from_ref, null_mut};

use anyhow::Result;
use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::{result as cuda, sys};
use rsrun_comm::{DataType, Gpu, Stream};
use rsrun_kernels::cuda::{NumberEncoding, TUNE_PTX};

const THREADS: u32 = 256;
const MOST_BLOCKS: usize = 1024;
/// For guards, misalignment, and counts just above a power of two.
const SLACK_BYTES: usize = 64 << 10;
const PRODUCT_WIDTH: usize = 2048;
const PRODUCT_DEPTH: usize = 256;
const PRODUCT_TILE: usize = 64;

/// It is freed when the process ends.
pub struct TestGpu {
    pub gpu: Gpu,
    /// The most bytes in one buffer of a call.
    pub largest: usize,
    /// Each has room for an input and an output.
    pub arenas: [u64; 2],
    pub streams: [Stream; 2],
    compute_stream: Stream,
    matrices: u64,
    is_wrong: u64,
    kernels: TestKernels,
}

struct TestKernels {
    fill: sys::CUfunction,
    compare: sys::CUfunction,
    check: sys::CUfunction,
    delay: sys::CUfunction,
    product: sys::CUfunction,
}

/// Whole numbers from `least` to `least + mask`, which depend on the seed and the rank.
#[derive(Clone, Copy)]
pub struct FillValues {
    pub least: u32,
    pub mask: u32,
    pub seed: u64,
    pub rank: usize,
}

/// Block `b` of an output is the sum of `summed` ranks' inputs from `offset` on, beginning with rank `first + b`.
#[derive(Clone, Copy)]
pub struct Expected {
    pub blocks: usize,
    pub offset: usize,
    pub first: usize,
    pub summed: usize,
}

macro_rules! launch {
    ($kernel:expr, $grid:expr, $stream:expr, $($parameter:expr),*) => {{
        let (x, y) = $grid;
        // SAFETY: each use gives the types of the kernel's parameters, and addresses within our allocations.
        Ok(unsafe {
            cuda::launch_kernel($kernel, (x as u32, y as u32, 1), (THREADS, 1, 1), 0, raw($stream),
                &mut [$(from_ref(&$parameter).cast_mut().cast::<c_void>()),*])
        }?)
    }};
}

impl TestGpu {
    /// Makes it the thread's.
    pub fn open(ordinal: i32, largest: usize) -> Result<TestGpu> {
        let gpu = Gpu::numbered(ordinal)?;
        let stream = || cuda::stream::create(StreamKind::NonBlocking).map(|stream| Stream(stream as usize));
        let zeros = |bytes| -> Result<u64> {
            let address = gpu.allocate(bytes)?;
            // SAFETY: the memory has that size.
            unsafe { cuda::memset_d8_sync(address, 0, bytes) }?;
            Ok(address)
        };
        // SAFETY: the context is alive, and the PTX ends with a NUL.
        let kernels = unsafe {
            cuda::ctx::set_current(cuda::primary_ctx::retain(ordinal)?)?;
            let module = cuda::module::load_data(TUNE_PTX.as_ptr().cast())?;
            let find = |name: &CStr| cuda::module::get_function(module, name.into());
            TestKernels {
                fill: find(c"rsrun_fill")?,
                compare: find(c"rsrun_compare")?,
                check: find(c"rsrun_check")?,
                delay: find(c"rsrun_delay")?,
                product: find(c"rsrun_product")?,
            }
        };
        let test_gpu = TestGpu {
            gpu,
            largest,
            arenas: [zeros(2 * largest + SLACK_BYTES)?, zeros(2 * largest + SLACK_BYTES)?],
            streams: [stream()?, stream()?],
            compute_stream: stream()?,
            matrices: zeros((2 * PRODUCT_DEPTH + PRODUCT_WIDTH) * PRODUCT_WIDTH * size_of::<f32>())?,
            is_wrong: zeros(size_of::<u32>())?,
            kernels,
        };
        test_gpu.wait().map(|()| test_gpu)
    }

    /// Like an arena, but in memory that peers cannot map.
    pub fn unmappable_arena(&self) -> Result<u64> {
        let bytes = 2 * self.largest + SLACK_BYTES;
        // SAFETY: the stream is ours, and the memory has that size.
        let address = unsafe {
            let address = cuda::malloc_async(raw(self.streams[0]), bytes)?;
            cuda::memset_d8_async(address, 0, bytes, raw(self.streams[0]))?;
            address
        };
        self.wait().map(|()| address)
    }

    pub fn fill(&self, into: u64, count: usize, data_type: DataType, values: FillValues, stream: Stream) -> Result<()> {
        let encoding = match (data_type, data_type.size()) {
            (DataType::F16, _) => NumberEncoding::Float16,
            (DataType::Bf16, _) => NumberEncoding::BrainFloat16,
            (DataType::F32, _) => NumberEncoding::Float32,
            (DataType::F64, _) => NumberEncoding::Float64,
            (_, 4) => NumberEncoding::Integer32,
            (_, 8) => NumberEncoding::Integer64,
            _ => NumberEncoding::Integer8,
        };
        let FillValues { least, mask, seed, rank } = values;
        launch!(self.kernels.fill, grid(count), stream, into, count, encoding, least, mask, seed, rank as u32)
    }

    /// The first `bytes` of the two arenas.
    pub fn compare_arenas(&self, bytes: usize, stream: Stream) -> Result<()> {
        let words = bytes.div_ceil(size_of::<u64>());
        launch!(self.kernels.compare, grid(words), stream, self.arenas[0], self.arenas[1], words, self.is_wrong)
    }

    /// The inputs must have been whole words of `seed`.
    pub fn check(&self, output: u64, count: usize, expected: Expected, seed: u64, stream: Stream) -> Result<()> {
        let [blocks, first, summed] = [expected.blocks, expected.first, expected.summed].map(|number| number as u32);
        let kernel = self.kernels.check;
        let offset = expected.offset;
        launch!(kernel, grid(count), stream, output, count, blocks, offset, first, summed, seed, self.is_wrong)
    }

    /// Waits for the GPU, and says whether all comparisons and checks so far have passed.
    pub fn is_right(&self) -> Result<bool> {
        let mut is_wrong = [0u32];
        self.wait()?;
        // SAFETY: the flag is one word.
        unsafe { cuda::memcpy_dtoh_sync(&mut is_wrong, self.is_wrong) }?;
        Ok(is_wrong == [0])
    }

    pub fn delay(&self, nanoseconds: u32, stream: Stream) -> Result<()> {
        launch!(self.kernels.delay, (1, 1), stream, nanoseconds)
    }

    /// In a stream of its own.
    pub fn multiply(&self) -> Result<()> {
        let factor_bytes = (PRODUCT_DEPTH * PRODUCT_WIDTH * size_of::<f32>()) as u64;
        let [left, right, product] = [0, 1, 2].map(|index| self.matrices + index * factor_bytes);
        let tiles = PRODUCT_WIDTH / PRODUCT_TILE;
        launch!(self.kernels.product, (tiles, tiles), self.compute_stream, left, right, product, PRODUCT_DEPTH as u32)
    }

    pub fn wait(&self) -> Result<()> {
        Ok(cuda::ctx::synchronize()?)
    }

    pub fn is_idle(&self, stream: Stream) -> bool {
        // SAFETY: the stream is ours.
        unsafe { sys::cuStreamQuery(raw(stream)) == sys::CUresult::CUDA_SUCCESS }
    }

    pub fn capture(&self, stream: Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut graph = null_mut();
        let mut executable = null_mut();
        // SAFETY: the stream is ours, and the results have places to go.
        unsafe {
            sys::cuStreamBeginCapture_v2(raw(stream), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
                .result()?;
            enqueue()?;
            sys::cuStreamEndCapture(raw(stream), &mut graph).result()?;
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
            sys::cuGraphDestroy(graph).result()?;
        }
        Ok(Graph(executable))
    }
}

pub struct Graph(sys::CUgraphExec);

impl Graph {
    pub fn launch(&self, stream: Stream) -> Result<()> {
        // SAFETY: both are ours.
        Ok(unsafe { sys::cuGraphLaunch(self.0, raw(stream)) }.result()?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets its launches finish.
        unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}

fn grid(count: usize) -> (usize, usize) {
    (count.div_ceil(THREADS as usize).clamp(1, MOST_BLOCKS), 1)
}

fn raw(stream: Stream) -> sys::CUstream {
    stream.0 as sys::CUstream
}

/// The same on all ranks for the same seed.
pub fn random(seed: u64, purpose: &str) -> usize {
    rsrun_comm::tracer::fingerprint((seed, purpose)) as usize
}
