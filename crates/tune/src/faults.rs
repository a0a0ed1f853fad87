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

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use tilehone_core::{
    Backend, Buffer, Candidate, Catalog, DeviceInfo, Dtype, Entry, Error, ExpertLayout, ExpertWeights, GemmArgs,
    GemmPlan, GemmSpec, Kernel, Lab, Libtype, Limits, MAX_EXPERTS, Matrix, Mem, MemMut, MoeArgs, MoePlan, MoeSpec,
    Place, Problem, QuantizeArgs, QuantizeSpec, Queue, Race, Random, Result, Role, Stages, Step, Stream, Target,
};

const MARK: &str = "_faulty_";

/// Enqueues an illegal access on a device.
pub type IllegalAccess = fn(Place, Stream) -> Result<()>;

/// Simulated microseconds that calls have taken since this was last read.
static CLOCK_US: AtomicUsize = AtomicUsize::new(0);
/// Whether a simulated race is on, whose results nobody reads.
static RACING: AtomicBool = AtomicBool::new(false);

/// Adds the candidates that `TILEHONE_FAULTS` lists to a back end.
pub fn inject(inner: Arc<dyn Backend>, illegal_access: IllegalAccess) -> Arc<dyn Backend> {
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
        illegal_access,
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
    illegal_access: IllegalAccess,
    simulated: bool,
    no_reference: bool,
}

impl FaultyBackend {
    /// Plans `kernel`, or the real default in place of a faulty one.
    fn plan<P: ?Sized>(
        &self,
        problem: Problem,
        kernel: &Kernel,
        plan: impl Fn(&Kernel) -> Result<Box<P>>,
    ) -> Result<FaultyPlan<P>> {
        let kind = kind_of(&kernel.name);
        let real = kind.map(|_| crate::plan::candidates(&*self.inner, &problem).swap_remove(0).kernel);
        Ok(FaultyPlan {
            real: plan(real.as_ref().unwrap_or(kernel))?,
            kind: kind.unwrap_or("timed1000x1000").into(),
            tokens: problem.tokens(),
            backend: Arc::clone(&self.inner),
            illegal_access: self.illegal_access,
            calls: AtomicUsize::new(0),
        })
    }
}

struct FaultyPlan<P: ?Sized> {
    real: Box<P>,
    kind: String,
    tokens: usize,
    backend: Arc<dyn Backend>,
    illegal_access: IllegalAccess,
    calls: AtomicUsize,
}

impl<P: ?Sized> FaultyPlan<P> {
    fn workspace(&self, real_bytes: usize) -> usize {
        if self.kind == "greedy" { 1 << 60 } else { real_bytes }
    }

    fn call(
        &self,
        stream: Stream,
        skewed: bool,
        mut out: MemMut<'_>,
        real: impl FnOnce(MemMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let (first, bytes) = (self.calls.fetch_add(1, Ordering::Relaxed) == 0, out.as_mem().len());
        match self.kind.as_str() {
            "late" if first => real(out),
            "abort" | "late" => std::process::abort(),
            "killed" => crate::worker::die(),
            "spin" => loop {
                std::thread::park();
            },
            "illegal" => (self.illegal_access)(self.backend.place(), stream),
            "zeros" => self.backend.fill(stream, out, 0),
            "idle" => Ok(()),
            "lastrow" => {
                real(out.reborrow())?;
                self.backend.fill(stream, out.slice(bytes - bytes / self.tokens..bytes), 0)
            }
            kind => {
                let times = kind.strip_prefix("timed").and_then(|times| times.split_once('x'));
                let us = times.and_then(|(even, crowded)| if skewed { crowded } else { even }.parse().ok());
                CLOCK_US.fetch_add(us.ok_or_else(|| Error::Input(format!("no fault `{kind}`")))?, Ordering::Relaxed);
                if RACING.load(Ordering::Relaxed) { Ok(()) } else { real(out) }
            }
        }
    }
}

impl GemmPlan for FaultyPlan<dyn GemmPlan> {
    fn workspace_bytes(&self) -> usize {
        self.workspace(self.real.workspace_bytes())
    }

    fn run(&self, stream: Stream, args: GemmArgs<'_>) -> Result<()> {
        let GemmArgs { x, x_scale, w, w_scale, bias, out, workspace } = args;
        self.call(stream, false, out, |out| {
            self.real.run(stream, GemmArgs { x, x_scale, w, w_scale, bias, out, workspace })
        })
    }
}

impl MoePlan for FaultyPlan<dyn MoePlan> {
    fn workspace_bytes(&self) -> usize {
        self.workspace(self.real.workspace_bytes())
    }

    fn run(&self, stream: Stream, args: MoeArgs<'_>, stages: Stages) -> Result<()> {
        let MoeArgs { x, weights, topk_weight, topk_ids, filter, out, workspace } = args;
        let ids = topk_ids.host::<i32>("topk_ids").unwrap_or_default();
        let mut loads = [0; MAX_EXPERTS];
        ids.iter().for_each(|&id| loads[id as usize] += 1);
        let skewed = loads.into_iter().any(|load| load > self.tokens / 2);
        self.call(stream, skewed, out, |out| {
            self.real.run(stream, MoeArgs { x, weights, topk_weight, topk_ids, filter, out, workspace }, stages)
        })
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
        fn new_queue() -> Result<Box<dyn Queue>>;
        fn synchronize(stream: Stream) -> Result<()>;
        fn quantize(stream: Stream, spec: &QuantizeSpec, args: QuantizeArgs<'_>) -> Result<()>;
        fn pack_linear(stream: Stream, n: usize, k: usize, w: Mem<'_>, packed: MemMut<'_>) -> Result<()>;
        fn expert_layout(stream: Stream, weights: &ExpertWeights<'_>) -> Result<ExpertLayout>;
        fn pack_experts(stream: Stream, from: &ExpertWeights<'_>, layout: &ExpertLayout, to: MemMut<'_>) -> Result<()>;
    }

    fn catalog(&self) -> &'static dyn Catalog {
        self.catalog
    }

    fn lab(&self) -> &dyn Lab {
        if self.simulated || self.no_reference { self } else { self.inner.lab() }
    }

    fn plan_gemm(&self, spec: &GemmSpec, kernel: &Kernel) -> Result<Box<dyn GemmPlan>> {
        Ok(Box::new(self.plan(Problem::Gemm(spec.problem), kernel, |kernel| self.inner.plan_gemm(spec, kernel))?))
    }

    fn plan_moe(&self, spec: &MoeSpec, kernel: &Kernel) -> Result<Box<dyn MoePlan>> {
        Ok(Box::new(self.plan(Problem::Moe(spec.problem), kernel, |kernel| self.inner.plan_moe(spec, kernel))?))
    }
}

impl Lab for FaultyBackend {
    delegate! { self => self.inner.lab();
        fn fill_random(to: MemMut<'_>, values: Random, seed: u64) -> Result<()>;
        fn count_non_finite(values: Mem<'_>, dtype: Dtype) -> Result<u64>;
        fn repeat(turns: usize, step: &mut dyn FnMut(Step) -> Result<()>) -> Result<()>;
        fn limits() -> Result<Limits>;
    }

    fn product(&self, matrix: &Matrix<'_>, vectors: &[f32]) -> Result<Vec<f32>> {
        if self.no_reference { std::process::abort() } else { self.inner.lab().product(matrix, vectors) }
    }

    fn race(&self, race: Race, enqueue: &mut dyn FnMut(usize, Stream) -> Result<()>) -> Result<Vec<Vec<f64>>> {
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
