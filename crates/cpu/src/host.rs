//! What this machine is.

use std::fs::read_to_string;

use tilehone_core::{DeviceInfo, Error, Result, Target};

use crate::engine::engines;

const MAX_THREADS: usize = 1024;
/// Assumed where the system does not say.
const CACHE_BYTES: usize = 32 << 20;
const MEMORY_BYTES: usize = 8 << 30;

/// `TILEHONE_THREADS`, or else the cores that this process may use.
pub fn threads() -> Result<usize> {
    parse_threads(&std::env::var_os("TILEHONE_THREADS").unwrap_or_default().to_string_lossy())
}

fn parse_threads(setting: &str) -> Result<usize> {
    if setting.trim().is_empty() {
        return Ok(std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS)));
    }
    setting.trim().parse().ok().filter(|threads| (1..=MAX_THREADS).contains(threads)).ok_or_else(|| {
        Error::Input(format!("TILEHONE_THREADS is `{setting}`, but must be a number from 1 to {MAX_THREADS}"))
    })
}

pub fn describe(threads: usize) -> DeviceInfo {
    let gfx = match std::env::consts::ARCH {
        _ if engines().avx2.is_some() => "x86_avx2",
        "x86_64" => "x86_sse2",
        "aarch64" => "aarch64_neon",
        _ => "cpu_generic",
    };
    let caches = (0..5).map(|level| read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{level}/size")));
    DeviceInfo {
        target: Target { gfx: gfx.into(), cu_num: threads },
        card: field("/proc/cpuinfo", "model name").unwrap_or_else(|| format!("{} CPU", std::env::consts::ARCH)),
        driver: String::new(),
        compiler: format!("rustc (tilehone {})", env!("CARGO_PKG_VERSION")),
        cache_bytes: caches.filter_map(|size| kibibytes(&size.ok()?)).max().unwrap_or(CACHE_BYTES),
        memory_bytes: field("/proc/meminfo", "MemTotal").and_then(|size| kibibytes(&size)).unwrap_or(MEMORY_BYTES),
    }
}

/// Asks that fresh memory for weights get huge pages. Streaming then misses the TLB far less, above all in a virtual
/// machine. It is only advice, so a refusal is ignored.
#[allow(unsafe_code)]
pub fn advise_huge_pages(memory: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let aligned = memory.split_at_mut(memory.as_ptr().align_offset(HUGE_PAGE).min(memory.len())).1;
    if aligned.len() >= HUGE_PAGE {
        #[cfg(target_os = "linux")]
        // SAFETY: the range lies within `memory`, and this advice changes neither its contents nor its mapping.
        unsafe {
            libc::madvise(aligned.as_mut_ptr().cast(), aligned.len() / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE)
        };
    }
}

/// The first value of `key` in a file of `key: value` lines.
fn field(path: &str, key: &str) -> Option<String> {
    let text = read_to_string(path).ok()?;
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|line| line.0.trim() == key)
        .map(|line| line.1.trim().into())
}

/// The bytes in `512K` or `512 kB`.
fn kibibytes(size: &str) -> Option<usize> {
    size.split(['K', 'k']).next()?.trim().parse::<usize>().ok()?.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_thread_count_names_the_setting() {
        assert_eq!(parse_threads(" 3 "), Ok(3));
        for setting in ["0", "-1", "many", "1e9", "99999"] {
            assert!(
                parse_threads(setting).unwrap_err().to_string().contains(&format!("TILEHONE_THREADS is `{setting}`"))
            );
        }
    }
}
