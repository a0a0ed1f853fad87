//! Opens devices for the commands that run kernels.

use std::sync::Arc;

use tilehone::{Device, Tables};
use tilehone_core::{
    Backend, Catalog, DeviceInfo, Error, GemmArgs, Libtype, MoeArgs, Place, Result, Stages, Stream, Target,
};
use tilehone_tune::{Dispatch, Plan, Served, Spec};
use tracing::subscriber::{NoSubscriber, with_default};

use crate::options::DeviceName;
use crate::output;

/// The device that was asked for, or else the first GPU, or else the CPU.
pub fn choose(device: Option<DeviceName>) -> DeviceName {
    device.unwrap_or_else(|| if tilehone::gpu_count() > 0 { DeviceName::Cuda(0) } else { DeviceName::Cpu })
}

/// Opens a back end. In a test build, it has the faulty candidates that the environment asks for.
pub fn open(device: DeviceName) -> Result<Arc<dyn Backend>> {
    Libtype::disabled()?;
    let backend = tilehone::open_backend(match device {
        DeviceName::Cpu => Place::Host,
        DeviceName::Cuda(ordinal) => Place::Cuda(ordinal),
    })?;
    #[cfg(feature = "faults")]
    let backend = tilehone_tune::faults::inject(backend, |place, stream| match place {
        Place::Cuda(ordinal) => tilehone_cuda::make_illegal_access(ordinal, stream),
        Place::Host => std::process::abort(),
    });
    Ok(backend)
}

/// The registry of a device that we run on.
pub fn catalog(target: &Target) -> Result<&'static dyn Catalog> {
    let catalog = tilehone::catalog_for(target).ok_or_else(|| {
        Error::Input(format!("tilehone has no kernels for {}; its targets are like sm90_h100 and x86_avx2", target.gfx))
    })?;
    #[cfg(feature = "faults")]
    let catalog = tilehone_tune::faults::catalog(catalog);
    Ok(catalog)
}

/// A device, for the line that says which one a command took.
pub fn describe(info: &DeviceInfo) -> String {
    format!("{} ({})", info.target, info.card)
}

/// The public operators on one device.
pub struct Operator(Device);

impl Operator {
    /// Opens a device with exactly these tables, neither strict nor recording, and says which it took.
    pub fn open(device: Option<DeviceName>, tables: &Tables) -> Result<Self> {
        let device = choose(device);
        let backend = open(device)?;
        output::note(format_args!("device: {device}, {}", describe(backend.info())));
        Ok(Self(Device::from_backend(backend, tables.clone().into())))
    }

    pub fn backend(&self) -> &dyn Backend {
        &**self.0.backend()
    }
}

impl Dispatch for Operator {
    fn plan(&self, spec: &Spec) -> Result<Served> {
        // The commands report each lookup's step themselves, so its warning would only repeat them.
        let (choice, plan) = with_default(NoSubscriber::new(), || match spec {
            Spec::Gemm(spec) => self.0.plan_gemm(spec).map(|p| (p.choice().clone(), Plan::Gemm(Box::new(Public(p))))),
            Spec::Moe(spec) => self.0.plan_moe(spec).map(|p| (p.choice().clone(), Plan::Moe(Box::new(Public(p))))),
        })?;
        Ok(Served { plan, kernel: choice.kernel, step: Some(choice.step.to_string()) })
    }
}

/// A plan of the public crate, in the form that the testbed runs.
struct Public<P>(P);

impl tilehone_core::GemmPlan for Public<tilehone::GemmPlan> {
    fn workspace_bytes(&self) -> usize {
        self.0.workspace_bytes()
    }

    fn run(&self, stream: Stream, args: GemmArgs<'_>) -> Result<()> {
        self.0.run(stream, args)
    }
}

impl tilehone_core::MoePlan for Public<tilehone::MoePlan> {
    fn workspace_bytes(&self) -> usize {
        self.0.workspace_bytes()
    }

    fn run(&self, stream: Stream, args: MoeArgs<'_>, stages: Stages) -> Result<()> {
        match stages {
            Stages::Both => self.0.run(stream, args),
            Stages::First => Err(Error::Unsupported("the public operator runs both stages".into())),
        }
    }
}
