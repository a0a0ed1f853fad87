//! Compiled kernels on disk: `<kernel>-<hash of source and options>/<compiler>.bin`.
//!
//! An entry is its own SHA-256, the log's length as a little-endian u32, the log, and the cubin. It appears by rename,
//! so any number of processes may share a cache. A damaged entry counts as absent, and a cache that cannot be written
//! only costs compiling again.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, str};

use sha2::{Digest, Sha256};

use super::locate::starting_with;
use super::nvrtc::Binary;

const CHECKSUM_BYTES: usize = 32;

#[derive(Debug, Clone)]
pub struct Cache {
    pub folder: PathBuf,
}

impl Cache {
    /// `TILEHONE_CACHE`, or else the user's cache folder. With neither there is no cache: a folder that other users can
    /// write must not supply code.
    pub fn from_env() -> Option<Self> {
        let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let of_user =
            || Some(set("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?.join("tilehone"));
        set("TILEHONE_CACHE").or_else(of_user).map(|folder| Self { folder })
    }

    /// The entry by this compiler or, with none at hand, by the newest that made one.
    pub fn read(&self, key: &str, compiler: Option<&str>) -> Option<Binary> {
        let folder = self.folder.join(key);
        let paths = compiler.map_or_else(|| starting_with(&folder, ""), |build| vec![entry(&folder, build)]);
        paths.iter().rev().find_map(|path| decode(&fs::read(path).ok()?))
    }

    /// Waits while another process compiles this kernel, and holds others off until the result is dropped.
    /// It only saves work, so where folders cannot be locked it does nothing.
    pub fn claim(&self, key: &str) -> Option<File> {
        let folder = self.folder.join(key);
        fs::create_dir_all(&folder).ok()?;
        File::open(folder).ok().filter(|folder| folder.lock().is_ok())
    }

    pub fn write(&self, key: &str, compiler: &str, binary: &Binary) -> io::Result<()> {
        let folder = self.folder.join(key);
        fs::create_dir_all(&folder)?;
        // A container often runs as another user than the one who warmed its cache.
        let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o644)).tempfile_in(&folder)?;
        file.write_all(&encode(binary))?;
        file.persist(entry(&folder, compiler))?;
        Ok(())
    }

    /// How many kernels it holds.
    pub fn count(&self) -> usize {
        starting_with(&self.folder, "").len()
    }
}

fn entry(folder: &Path, compiler: &str) -> PathBuf {
    folder.join(format!("{compiler}.bin"))
}

fn encode(binary: &Binary) -> Vec<u8> {
    let body = [&(binary.log.len() as u32).to_le_bytes(), binary.log.as_bytes(), &binary.cubin].concat();
    [&Sha256::digest(&body)[..], &body].concat()
}

fn decode(bytes: &[u8]) -> Option<Binary> {
    let (checksum, body) = bytes.split_at_checked(CHECKSUM_BYTES)?;
    let (log_len, rest) = body.split_first_chunk().filter(|_| Sha256::digest(body)[..] == *checksum)?;
    let (log, cubin) = rest.split_at_checked(u32::from_le_bytes(*log_len) as usize)?;
    Some(Binary { cubin: cubin.into(), log: str::from_utf8(log).ok()?.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn binary(byte: u8) -> Binary {
        Binary { cubin: vec![byte; 1000], log: "Used 32 registers".into() }
    }

    #[test]
    fn an_entry_serves_its_own_compiler_or_a_machine_with_none() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().into() };
        cache.write("k", "12.9-1", &binary(1)).unwrap();
        cache.write("k", "13.0-1", &binary(2)).unwrap();
        assert_eq!(cache.read("k", Some("12.9-1")), Some(binary(1)));
        assert_eq!(cache.read("k", Some("13.1-1")), None);
        assert_eq!(cache.read("k", None), Some(binary(2)));
        assert_eq!(cache.read("other", None), None);
    }

    #[test]
    fn every_truncation_and_flipped_byte_is_noticed() {
        let bytes = encode(&binary(7));
        assert_eq!(decode(&bytes), Some(binary(7)));
        for at in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1;
            assert_eq!((decode(&bytes[..at]), decode(&flipped)), (None, None), "byte {at}");
        }
    }
}
