//! Starts the workers, on this machine or through Ray.

use std::ffi::OsString;
use std::process::Command;

use tilehone_core::{Error, Result};
use tilehone_tune::{Cluster, Launcher, Pool, Scheduler};

use super::flags::{Devices, Tune};
use crate::device::backend;
use crate::options::DeviceName;
use crate::output;

/// It is built in, so that the binary needs only a Python with Ray, and not our package too.
const RAY_BROKER: &str = include_str!("../../../../../python/tilehone/_ray.py");

/// Starts the devices that the flags ask for, and says which they are.
pub fn start(flags: &Tune, program: &[OsString]) -> Result<Box<dyn Scheduler>> {
    let (place, scheduler): (String, Box<dyn Scheduler>) = match &flags.ray {
        Some(address) => (format!("Ray at {address}"), Box::new(Cluster::connect(broker(flags, address, program)?)?)),
        None => {
            let devices = local_devices(flags)?;
            let launchers: Vec<_> = devices.iter().map(|&device| Launcher::new(program, device)).collect();
            (
                devices.iter().map(DeviceName::to_string).collect::<Vec<_>>().join(" "),
                Box::new(Pool::start(&launchers)?),
            )
        }
    };
    let mut kinds: Vec<String> = scheduler.devices().iter().map(|device| backend::describe(&device.info)).collect();
    kinds.sort();
    let counted =
        |kind: &[String]| if let [one] = kind { one.clone() } else { format!("{} x {}", kind.len(), kind[0]) };
    output::note(format_args!(
        "device: {place}, {}",
        kinds.chunk_by(String::eq).map(counted).collect::<Vec<_>>().join(", ")
    ));
    Ok(scheduler)
}

fn local_devices(flags: &Tune) -> Result<Vec<DeviceName>> {
    let wanted = flags.mp.map(|mp| mp as usize);
    let devices = match flags.device {
        Some(Devices::One(device)) => vec![device],
        asked => match tilehone::gpu_count() {
            // Where a GPU was asked for, its worker says why there is none.
            0 => vec![if asked.is_some() { DeviceName::Cuda(0) } else { DeviceName::Cpu }],
            gpus => (0..wanted.unwrap_or(gpus).min(gpus)).map(DeviceName::Cuda).collect(),
        },
    };
    if let Some(wanted) = wanted.filter(|&wanted| wanted > devices.len()) {
        output::note(format_args!(
            "note: --mp {wanted} is cut to {}: workers that shared a device would spoil each other's times",
            devices.len()
        ));
    }
    Ok(devices)
}

fn broker(flags: &Tune, address: &str, program: &[OsString]) -> Result<Command> {
    let device = match flags.device {
        None => "auto",
        Some(Devices::EveryGpu) => "cuda",
        Some(Devices::One(DeviceName::Cpu)) => "cpu",
        Some(Devices::One(gpu)) => {
            return Err(Error::Input(format!("with --ray, Ray chooses the GPUs: give --device cuda, not {gpu}")));
        }
    };
    let own_python = matches!(program, [_, flag, _] if flag == "-c").then(|| program[0].clone());
    let python = std::env::var_os("TILEHONE_PYTHON").or(own_python).unwrap_or_else(|| "python3".into());
    let mut command = Command::new(python);
    let gpus = if address == "local" && device != "cpu" { tilehone::gpu_count() } else { 0 };
    // With -c, Python would import a user's `ray.py` or `json.py` from the current folder.
    let text = format!("import sys; sys.path[:] = filter(None, sys.path)\n{RAY_BROKER}");
    command.args(["-c", &text, address, device, &gpus.to_string()]).args(program);
    Ok(command)
}
