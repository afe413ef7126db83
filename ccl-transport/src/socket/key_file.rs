//! The key that a user's hosts share through their home folder, for jobs that bring none.

use super::{JobKey, random};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::OnceLock,
};

const NAME: &str = ".ccl-rs.key";
const MAX_BYTES: u64 = 4096;

/// It is read, or made, only when a connection needs it.
pub struct KeyFile {
    home: Option<PathBuf>,
    key: OnceLock<JobKey>,
}

impl KeyFile {
    pub fn new(home: Option<&str>) -> Self {
        Self { home: home.map(PathBuf::from), key: OnceLock::new() }
    }

    /// The key that the file's text would give as `CCL_JOB_KEY`.
    pub fn key(&self) -> Result<&JobKey, String> {
        if let Some(key) = self.key.get() {
            return Ok(key);
        }
        let home = self.home.clone().or_else(std::env::home_dir);
        let path = home.ok_or("there is no home folder for the key file")?.join(NAME);
        let text = match read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => create(&path).and_then(|()| read(&path)),
            read => read,
        };
        let text = text.map_err(|cause| format!("cannot use the key file {}: {cause}", path.display()))?;
        Ok(self.key.get_or_init(|| JobKey::from_text(text.trim())))
    }
}

fn read(path: &Path) -> io::Result<String> {
    let file = File::open(path)?;
    if file.metadata()?.mode() & 0o077 != 0 {
        return Err(io::Error::other("other users have access to it; delete it, or `chmod 600` it"));
    }
    let mut text = String::new();
    file.take(MAX_BYTES).read_to_string(&mut text)?;
    if text.trim().is_empty() { Err(io::Error::other("it is empty; delete it")) } else { Ok(text) }
}

/// Of ranks that race, one gets its file in place, and nobody sees a part of it.
fn create(path: &Path) -> io::Result<()> {
    let suffix = hex::encode(random::<8>().map_err(io::Error::other)?);
    let draft = path.with_file_name(format!("{NAME}.{suffix}"));
    let text = hex::encode(random::<32>().map_err(io::Error::other)?) + "\n";
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
    // NFS has only the first way, and some FUSE file systems only the second.
    let placed = written.and_then(|()| match fs::hard_link(&draft, path) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
            Ok(renameat_with(CWD, &draft, CWD, path, RenameFlags::NOREPLACE)?)
        }
        linked => linked,
    });
    let _ = fs::remove_file(&draft);
    placed.or_else(|cause| if cause.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(cause) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{os::unix::fs::PermissionsExt, sync::Barrier, thread};

    #[test]
    fn ranks_that_race_get_one_private_file() {
        for _ in 0..10 {
            let (home, start) = (tempfile::tempdir().unwrap(), Barrier::new(8));
            let rank = || {
                start.wait();
                KeyFile::new(home.path().to_str()).key().unwrap().clone()
            };
            let keys =
                thread::scope(|scope| [(); 8].map(|()| scope.spawn(rank)).map(|it| it.join().unwrap()));
            let path = home.path().join(NAME);
            let text = fs::read_to_string(&path).unwrap();
            assert!(keys.iter().all(|key| *key == JobKey::from_text(text.trim())));
            assert_eq!(fs::metadata(path).unwrap().mode() & 0o777, 0o600);
            assert_eq!(fs::read_dir(&home).unwrap().count(), 1);
        }
    }

    #[test]
    fn an_exposed_or_empty_file_is_refused() {
        let home = tempfile::tempdir().unwrap();
        for (text, mode, words) in [("secret", 0o644, "chmod 600"), ("\r\n", 0o600, "empty")] {
            fs::write(home.path().join(NAME), text).unwrap();
            fs::set_permissions(home.path().join(NAME), PermissionsExt::from_mode(mode)).unwrap();
            assert!(KeyFile::new(home.path().to_str()).key().err().unwrap().contains(words));
        }
    }
}
