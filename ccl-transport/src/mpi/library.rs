//! Finds the libmpi that belongs to the program or its launcher, and the plug-in for that one's ABI.

use super::abi;
use crate::process::{ancestors, own_folder};
use ccl_core::{Result, Settings, error};
use libc::{RTLD_GLOBAL, RTLD_LAZY, RTLD_LOCAL, RTLD_NODELETE, RTLD_NOLOAD, RTLD_NOW};
use libloading::os::unix::Library;
use std::{
    ffi::{CStr, CString, OsStr, c_int, c_void},
    fs,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

/// The names by which to load a library. One that is loaded already may have any.
const OPEN_MPI: [&str; 2] = ["libmpi.so.40", "libmpi.so.80"];
/// MPICH's ABI is also that of Intel MPI, MVAPICH and Cray MPICH. Debian has the second name.
const MPICH: [&str; 4] = ["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12", "libmpi_gnu.so.12"];

const OPEN_MPI_LAUNCHERS: [&str; 5] = ["prte", "prted", "prterun", "orted", "orterun"];
const MPICH_LAUNCHERS: [&str; 2] = ["hydra_pmi_proxy", "mpiexec.hydra"];

fn open(name: impl AsRef<OsStr>, flags: c_int) -> Result<Library, libloading::Error> {
    // SAFETY: an MPI and our plug-in are made to be loaded.
    unsafe { Library::open(Some(name), flags | RTLD_NODELETE) }
}

fn has(library: &Library, symbol: &CStr) -> bool {
    // SAFETY: the address is not used.
    unsafe { library.get::<*const u8>(symbol.to_bytes_with_nul()) }.is_ok()
}

/// The paths of the libraries in this process.
fn loaded_objects() -> Vec<CString> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader describes one object, and passes on the list given below.
        unsafe {
            if !(*object).dlpi_name.is_null() {
                (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*object).dlpi_name).to_owned());
            }
        }
        0
    }
    let mut paths = Vec::new();
    // SAFETY: the callback takes that list, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    paths
}

/// The path of the object that defines `MPI_Initialized` for the one at `path`: itself, or one that it needs.
fn mpi_behind(path: &CStr) -> Option<PathBuf> {
    // SAFETY: nothing new is loaded. `Dl_info` is plain data, whose name lasts while `object` is open.
    unsafe {
        let object = Library::open(Some(OsStr::from_bytes(path.to_bytes())), RTLD_LAZY | RTLD_NOLOAD).ok()?;
        let function = *object.get::<*const c_void>(b"MPI_Initialized\0").ok()?;
        let mut owner: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &mut owner) != 0 && !owner.dli_fname.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(owner.dli_fname).to_bytes()).into())
    }
}

/// The libmpi that is in the process already, whatever its name, opened with `visibility`.
fn loaded(visibility: c_int) -> Option<Library> {
    let program = Library::this();
    if has(&program, c"MPI_Initialized") {
        return Some(program);
    }
    // Python loads mpi4py's privately, so each object has to be asked.
    let path = loaded_objects().iter().find_map(|path| mpi_behind(path))?;
    open(path, RTLD_LAZY | RTLD_NOLOAD | visibility).ok()
}

pub fn is_loaded() -> bool {
    loaded(RTLD_LOCAL).is_some()
}

/// Calls `MPI_Initialized` or `MPI_Finalized`.
fn flag(libmpi: &Library, name: &CStr) -> bool {
    let mut flag = 0;
    // SAFETY: the signature is the standard's, which allows these calls at any time.
    unsafe {
        let query = libmpi.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name.to_bytes_with_nul());
        query.is_ok_and(|query| query(&mut flag) == 0) && flag != 0
    }
}

pub fn is_initialised() -> bool {
    loaded(RTLD_LOCAL).is_some_and(|libmpi| flag(&libmpi, c"MPI_Initialized"))
}

/// The size of `MPI_COMM_WORLD`, if the program's MPI is running. It needs no plug-in.
pub fn world_size() -> Option<usize> {
    const MPICH_WORLD: usize = 0x4400_0000;
    let libmpi =
        loaded(RTLD_LOCAL).filter(|it| flag(it, c"MPI_Initialized") && !flag(it, c"MPI_Finalized"))?;
    let mut size = 0;
    // SAFETY: MPI is running, and this is its ABI's handle. A pointer and an `int` go in the same register.
    unsafe {
        let world = match abi_of(&libmpi, &title(&libmpi)?)? {
            "openmpi" => *libmpi.get::<usize>(b"ompi_mpi_comm_world\0").ok()?,
            _ => MPICH_WORLD,
        };
        libmpi.get::<unsafe extern "C" fn(usize, *mut c_int) -> c_int>(b"MPI_Comm_size\0").ok()?(
            world, &mut size,
        );
    }
    size.try_into().ok()
}

/// The nearest ancestor that is an MPI launcher: its installation's prefix, and its library's names.
fn launcher() -> Option<(PathBuf, &'static [&'static str])> {
    ancestors().find_map(|process| {
        let program = fs::read_link(format!("/proc/{process}/exe")).ok()?;
        let names: &[_] = match program.file_name()?.to_str()? {
            name if OPEN_MPI_LAUNCHERS.contains(&name) => &OPEN_MPI,
            name if MPICH_LAUNCHERS.contains(&name) => &MPICH,
            _ => return None,
        };
        Some((program.parent()?.parent()?.to_owned(), names))
    })
}

/// Where libmpi may be, the likeliest first. Bare names are left to the loader's search.
fn candidates(settings: &Settings) -> Vec<PathBuf> {
    if let Some(path) = &settings.mpi_library {
        return vec![path.into()];
    }
    if let Some((prefix, names)) = launcher() {
        let folders = ["lib", "lib/release", "lib64"].map(|folder| prefix.join(folder));
        let beside = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
        return beside.filter(|path| path.exists()).chain(names.iter().map(PathBuf::from)).collect();
    }
    let is_set = |name| settings.environment.get(name).is_some();
    let names = match (is_set("OMPI_COMM_WORLD_SIZE"), is_set("PMI_RANK")) {
        (true, _) => OPEN_MPI.to_vec(),
        (false, true) => [&MPICH[..], &OPEN_MPI].concat(),
        (false, false) => [&OPEN_MPI[..], &MPICH].concat(),
    };
    names.into_iter().map(PathBuf::from).collect()
}

/// The first of `paths` that loads, or why none does.
fn first_of(paths: &[PathBuf], flags: c_int) -> Result<Library, String> {
    let mut causes = Vec::new();
    let found =
        paths.iter().find_map(|path| open(path, flags).map_err(|cause| causes.push(cause.to_string())).ok());
    found.ok_or_else(|| causes.join("; "))
}

/// The library's own name for itself, such as `Open MPI v4.1.4`.
fn title(libmpi: &Library) -> Option<String> {
    // Above MPI_MAX_LIBRARY_VERSION_STRING of every ABI.
    let (mut text, mut len) = (vec![0u8; 16 << 10], 0);
    // SAFETY: the signature is the standard's, which allows this call at any time.
    unsafe {
        libmpi.get::<unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int>(b"MPI_Get_library_version\0").ok()?(
            text.as_mut_ptr(),
            &mut len,
        )
    };
    let text = String::from_utf8_lossy(&text);
    Some(text.split(['\n', ',', '\0']).next()?.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// The plug-in's name for the library's ABI.
fn abi_of(libmpi: &Library, title: &str) -> Option<&'static str> {
    let (mut major, mut minor) = (-1, -1);
    // SAFETY: the signature is the standard's, which allows this call at any time.
    unsafe {
        if let Ok(query) =
            libmpi.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>(b"MPI_Abi_get_version\0")
        {
            query(&mut major, &mut minor);
        }
    }
    match () {
        // A build for the ABI of MPI 5 keeps its name, but none of its handles.
        _ if major > 0 => None,
        _ if has(libmpi, c"ompi_mpi_comm_world") => Some("openmpi"),
        _ => ["MPICH", "Intel(R) MPI", "MVAPICH"].iter().any(|name| title.contains(name)).then_some("mpich"),
    }
}

/// Loads libmpi and its plug-in for good, and gives the library's title with the plug-in's table.
pub fn load(settings: &Settings) -> Result<(String, &'static abi::Table)> {
    // The plug-in's symbols, and those of Open MPI's own components, resolve only against a global libmpi.
    let libmpi =
        loaded(RTLD_GLOBAL).map_or_else(|| first_of(&candidates(settings), RTLD_LAZY | RTLD_GLOBAL), Ok);
    let libmpi = libmpi.map_err(|causes| {
        error!(
            Unsupported,
            "cannot load an MPI ({causes}): install the launcher's (Debian: openmpi-bin or mpich), \
             and put its folder in LD_LIBRARY_PATH or its path in CCL_MPI_LIBRARY_PATH"
        )
    })?;
    let title = title(&libmpi).unwrap_or_else(|| "this library".into());
    let Some(abi) = abi_of(&libmpi, &title) else {
        return Err(error!(Unsupported, "{title} has neither the ABI of Open MPI nor that of MPICH"));
    };
    let file = PathBuf::from(format!("libccl_mpi_{abi}.so"));
    let folder = own_folder().unwrap_or_default();
    let remedy = format!("run `cargo xtask mpi-plugins {}` in the source of ccl-rs", folder.display());
    let beside =
        [folder.join(&file), folder.join("../lib").join(&file)].into_iter().find(|path| path.exists());
    let plugin = open(beside.unwrap_or(file), RTLD_NOW | RTLD_LOCAL)
        .map_err(|cause| error!(Unsupported, "cannot load the plug-in for {title} ({cause}): {remedy}"))?;
    // SAFETY: every version of the table starts with its version, and the plug-in is never unloaded.
    unsafe {
        match plugin.get::<*const abi::Table>(b"ccl_mpi_plugin\0") {
            Ok(table) if *table.cast::<u32>() == abi::VERSION => Ok((title, &**table)),
            _ => {
                Err(error!(Unsupported, "the plug-in for {title} is of another version of ccl-rs: {remedy}"))
            }
        }
    }
}
