//! Candidates that misbehave on purpose, so that tests can show that the tuner survives them.
//!
//! `TILEHONE_FAULTS` lists them, separated by commas. They come before the real candidates, so the first is the
//! default. A suffix such as `@4` limits one to that token count.
//!
//! | Name | What a call does |
//! |---|---|
//! | `abort`, `killed` | Aborts the process; has it killed, as the kernel does when memory runs out |
//! | `late` | Is right once, and then aborts |
//! | `spin` | Never returns |
//! | `illegal` | Makes an illegal access on a GPU |
//! | `greedy` | Asks for more workspace than there is memory |
//! | `zeros`, `idle` | Quickly writes zeros; writes nothing |
//! | `lastrow` | Is right but for the last row |
//! | `timedAxB` | Is right, and takes A microseconds, or B under skewed routing, on a simulated clock |
//!
//! Two names are no candidates: `alone` hides the real ones, and `reference` aborts whenever the reference is computed.
//!
//! With any `timed` candidate the clock is simulated: real kernels take 1000 microseconds, and times vary by 2%.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use tilehone_core::{
    Args, Backend, Buffer, Candidate, Catalog, DeviceInfo, DeviceSpan, Dtype, Entry, Error, ExpertLayout,
    ExpertWeights, Harness, Kernel, Libtype, Limits, MAX_EXPERTS, Matrix, Mem, MemMut, Place, Plan, Problem,
    QuantizeArgs, QuantizeSpec, Race, Random, Replay, Result, Role, RouteArgs, Router, Spec, Stream, Target,
};

const MARK: &str = "_faulty_";

/// Simulated microseconds that calls have taken since this was last read.
static CLOCK_US: AtomicUsize = AtomicUsize::new(0);
/// Whether a simulated race is on, whose results nobody reads.
static RACING: AtomicBool = AtomicBool::new(false);

/// Adds the candidates that `TILEHONE_FAULTS` lists to a back end.
pub fn inject(inner: Arc<dyn Backend>) -> Arc<dyn Backend> {
    let Ok(list) = std::env::var("TILEHONE_FAULTS") else { return inner };
    let fault = |fault: &str| match fault.split_once('@') {
        Some((kind, tokens)) => (kind.to_owned(), tokens.parse().ok()),
        None => (fault.to_owned(), None),
    };
    let faults = list.split(',').filter(|fault| !["", "alone", "reference"].contains(fault)).map(fault).collect();
    let catalog = Box::leak(Box::new(FaultyCatalog { inner: inner.catalog(), faults, alone: list.contains("alone") }));
    Arc::new(FaultyBackend {
        inner,
        catalog,
        simulated: list.contains("timed"),
        no_reference: list.contains("reference"),
    })
}

/// A registry that also takes the names of faulty candidates, so that their rows can be saved.
pub fn catalog(inner: &'static dyn Catalog) -> &'static dyn Catalog {
    static MADE: Mutex<Vec<&'static FaultyCatalog>> = Mutex::new(Vec::new());
    let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
    let known = made.iter().find(|made| std::ptr::eq(made.inner.entries(), inner.entries())).copied();
    known.unwrap_or_else(|| {
        *made.push_mut(Box::leak(Box::new(FaultyCatalog { inner, faults: Vec::new(), alone: false })))
    })
}

fn kind_of(name: &str) -> Option<&str> {
    Some(name.split_once(MARK)?.1)
}

struct FaultyCatalog {
    inner: &'static dyn Catalog,
    faults: Vec<(String, Option<usize>)>,
    alone: bool,
}

impl Catalog for FaultyCatalog {
    fn libtypes(&self, target: &Target) -> Vec<Libtype> {
        self.inner.libtypes(target)
    }

    fn entries(&self) -> &[Entry] {
        self.inner.entries()
    }

    fn entry(&self, name: &str) -> Option<Entry> {
        let libtype = Libtype::of_kernel(name)?;
        let faulty = |_| Entry { libtype, name: name.into(), role: Role::Gemm, block_m: 16, split_k: 1 };
        kind_of(name).map(faulty).or_else(|| self.inner.entry(name))
    }

    fn fits(&self, target: &Target, problem: &Problem, kernel: &Kernel) -> Result<()> {
        if kind_of(&kernel.name).is_some() { Ok(()) } else { self.inner.fits(target, problem, kernel) }
    }

    fn candidates(&self, target: &Target, problem: &Problem) -> Vec<Candidate> {
        let real = self.inner.candidates(target, problem);
        let Some(Candidate { kernel: first, predicted_us }) = real.first().cloned() else { return real };
        let active = self.faults.iter().filter(|(_, tokens)| tokens.is_none_or(|tokens| tokens == problem.tokens()));
        let faulty = active.map(|(kind, _)| {
            let name = format!("{}{MARK}{kind}", first.libtype);
            let kernel = Kernel { libtype: first.libtype, name2: first.name2.as_ref().map(|_| name.clone()), name };
            Candidate { kernel, predicted_us }
        });
        faulty.chain(real.into_iter().filter(|_| !self.alone)).collect()
    }

    fn warm(&self, target: &Target, problem: &Problem, kernel: &Kernel) -> Result<usize> {
        self.inner.warm(target, problem, kernel)
    }
}

struct FaultyBackend {
    inner: Arc<dyn Backend>,
    catalog: &'static FaultyCatalog,
    simulated: bool,
    no_reference: bool,
}

struct FaultyPlan {
    real: Box<dyn Plan>,
    kind: String,
    tokens: usize,
    backend: Arc<dyn Backend>,
    calls: AtomicUsize,
}

impl FaultyPlan {
    fn make_illegal_access(&self) -> Result<()> {
        let Place::Cuda(ordinal) = self.backend.place() else { std::process::abort() };
        // SAFETY: the first page is never mapped, so the kernel that writes there faults and changes nothing.
        let nowhere = unsafe { DeviceSpan::new(ordinal, 256, 256).assume_exclusive() };
        self.backend.harness().fill_random(MemMut::Device(nowhere), Random::Bytes(0, 255), 0)
    }

    /// Whether over half of the tokens go to one expert.
    fn is_skewed(&self, args: &Args<'_>) -> bool {
        let Args::Moe(args, ..) = args else { return false };
        let ids = args.topk_ids.host::<i32>("topk_ids").unwrap_or_default();
        let mut loads = [0; MAX_EXPERTS];
        ids.iter().flat_map(|&id| usize::try_from(id)).for_each(|id| loads[id] += 1);
        loads.into_iter().any(|load| load > self.tokens / 2)
    }
}

impl Plan for FaultyPlan {
    fn workspace_bytes(&self) -> usize {
        if self.kind == "greedy" { 1 << 60 } else { self.real.workspace_bytes() }
    }

    fn run(&self, stream: Stream, mut args: Args<'_>) -> Result<()> {
        let (first, bytes) = (self.calls.fetch_add(1, Ordering::Relaxed) == 0, args.out().as_mem().len());
        match self.kind.as_str() {
            "late" if first => self.real.run(stream, args),
            "abort" | "late" => std::process::abort(),
            "killed" => crate::worker::die(),
            "spin" => loop {
                std::thread::park();
            },
            "illegal" => self.make_illegal_access(),
            "zeros" => self.backend.fill(stream, args.out().reborrow(), 0),
            "idle" => Ok(()),
            "lastrow" => {
                let mut out = std::mem::replace(args.out(), MemMut::Host(&mut []));
                let mut shorter: Args<'_> = args;
                *shorter.out() = out.reborrow();
                self.real.run(stream, shorter)?;
                self.backend.fill(stream, out.slice(bytes - bytes / self.tokens..bytes), 0)
            }
            kind => {
                let times = kind.strip_prefix("timed").and_then(|times| times.split_once('x'));
                let us =
                    times.and_then(|(even, skewed)| if self.is_skewed(&args) { skewed } else { even }.parse().ok());
                CLOCK_US.fetch_add(us.ok_or_else(|| Error::Input(format!("no fault `{kind}`")))?, Ordering::Relaxed);
                if RACING.load(Ordering::Relaxed) { Ok(()) } else { self.real.run(stream, args) }
            }
        }
    }
}

/// Implements trait methods by calling the same ones on `self.inner`, or on what a method of it gives.
macro_rules! delegate {
    ($this:ident => $to:expr; $(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&$this, $($arg: $type),*) -> $result { $to.$name($($arg),*) })*
    };
}

impl Backend for FaultyBackend {
    delegate! { self => self.inner;
        fn place() -> Place;
        fn info() -> &DeviceInfo;
        fn available(libtype: Libtype) -> Result<()>;
        fn alloc(bytes: usize) -> Result<Buffer>;
        fn upload(from: &[u8], to: MemMut<'_>) -> Result<()>;
        fn download(from: Mem<'_>, to: &mut [u8]) -> Result<()>;
        fn fill(stream: Stream, to: MemMut<'_>, byte: u8) -> Result<()>;
        fn synchronize(stream: Stream) -> Result<()>;
        fn quantize(stream: Stream, spec: &QuantizeSpec, args: QuantizeArgs<'_>) -> Result<()>;
        fn route(stream: Stream, router: &Router, tokens: usize, args: RouteArgs<'_>) -> Result<()>;
        fn pack_linear(stream: Stream, n: usize, k: usize, w: Mem<'_>, packed: MemMut<'_>) -> Result<()>;
        fn expert_layout(stream: Stream, weights: &ExpertWeights<'_>) -> Result<ExpertLayout>;
        fn pack_experts(stream: Stream, from: &ExpertWeights<'_>, layout: &ExpertLayout, to: MemMut<'_>) -> Result<()>;
    }

    fn catalog(&self) -> &'static dyn Catalog {
        self.catalog
    }

    fn harness(&self) -> &dyn Harness {
        if self.simulated || self.no_reference { self } else { self.inner.harness() }
    }

    /// Plans `kernel`, or the real default in place of a faulty one.
    fn plan(&self, spec: &Spec, kernel: &Kernel) -> Result<Box<dyn Plan>> {
        let kind = kind_of(&kernel.name);
        let real = kind.map(|_| crate::plan::candidates(&*self.inner, &spec.problem()).swap_remove(0).kernel);
        Ok(Box::new(FaultyPlan {
            real: self.inner.plan(spec, real.as_ref().unwrap_or(kernel))?,
            kind: kind.unwrap_or("timed1000x1000").into(),
            tokens: spec.problem().tokens(),
            backend: Arc::clone(&self.inner),
            calls: AtomicUsize::new(0),
        }))
    }
}

impl Harness for FaultyBackend {
    delegate! { self => self.inner.harness();
        fn fill_random(to: MemMut<'_>, values: Random, seed: u64) -> Result<()>;
        fn count_non_finite(values: Mem<'_>, dtype: Dtype) -> Result<u64>;
        fn limits() -> Result<Limits>;
    }

    fn product(&self, matrix: &Matrix<'_>, vectors: &[f32]) -> Result<Vec<f32>> {
        if self.no_reference { std::process::abort() } else { self.inner.harness().product(matrix, vectors) }
    }

    unsafe fn repeat(&self, turns: usize, step: &mut dyn FnMut(Replay) -> Result<()>) -> Result<()> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.inner.harness().repeat(turns, step) }
    }

    unsafe fn new_stream(&self) -> Result<Stream> {
        // SAFETY: the caller's duties are the same.
        unsafe { self.inner.harness().new_stream() }
    }

    unsafe fn race(&self, race: Race, enqueue: &mut dyn FnMut(usize, Stream) -> Result<()>) -> Result<Vec<Vec<f64>>> {
        let mut rng = fastrand::Rng::with_seed(0);
        let turns = |contestant| {
            CLOCK_US.store(0, Ordering::Relaxed);
            RACING.store(true, Ordering::Relaxed);
            let enqueued = enqueue(contestant, Stream::DEFAULT);
            RACING.store(false, Ordering::Relaxed);
            enqueued?;
            let us = CLOCK_US.load(Ordering::Relaxed) as f64;
            Ok((0..race.rounds).map(|_| us * (0.98 + 0.04 * rng.f64())).collect())
        };
        (0..race.contestants).map(turns).collect()
    }
}
