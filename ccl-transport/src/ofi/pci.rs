//! Which GPU a rank works with, and how near a NIC is to it.

use ccl_core::Settings;
use std::{
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

const DEVICES: &str = "/sys/bus/pci/devices";
const NVIDIA: &str = "0x10de";
const INTEL: &str = "0x8086";
/// The class of display controllers, which includes those without a display.
const GPU_CLASS: &str = "0x03";
/// Where Intel's processors have a GPU of their own.
const INTEGRATED: &str = "0000:00:02.0";
/// In a container this lists only its own GPUs, where sysfs has all of the host's.
const NVIDIA_GPUS: &str = "/proc/driver/nvidia/gpus";

static GPU_FINDER: OnceLock<fn() -> Option<String>> = OnceLock::new();

/// `finder` gives the PCI address of the GPU that the calling thread has chosen, if it has.
pub fn set_gpu_finder(finder: fn() -> Option<String>) {
    GPU_FINDER.get_or_init(|| finder);
}

pub fn folder(address: &str) -> PathBuf {
    Path::new(DEVICES).join(address.to_lowercase())
}

fn attribute(device: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(device.join(name)).ok()?.trim().to_owned())
}

pub fn gpu_in_use() -> Option<PathBuf> {
    folder(&GPU_FINDER.get()?()?).canonicalize().ok()
}

/// The GPU that this rank takes if a host's ranks take those that they see in turn, as nearly all programs do.
pub fn likely_gpu(settings: &Settings, local_rank: usize) -> Option<PathBuf> {
    [(NVIDIA, "CUDA_VISIBLE_DEVICES"), (INTEL, "ZE_AFFINITY_MASK")].into_iter().find_map(|(vendor, mask)| {
        let gpus = gpus_of(vendor);
        let index = visible_index(settings.environment.get(mask), gpus.len(), local_rank)?;
        folder(gpus.get(index)?).canonicalize().ok()
    })
}

/// The addresses of a vendor's GPUs, in order.
fn gpus_of(vendor: &str) -> Vec<String> {
    let is_hidden = |address: &str| {
        let listed = Path::new(NVIDIA_GPUS);
        address == INTEGRATED || vendor == NVIDIA && listed.exists() && !listed.join(address).exists()
    };
    let is_gpu = |address: &String| {
        let device = folder(address);
        attribute(&device, "class").is_some_and(|class| class.starts_with(GPU_CLASS))
            && attribute(&device, "vendor").as_deref() == Some(vendor)
            && !is_hidden(address)
    };
    let entries = fs::read_dir(DEVICES).into_iter().flatten().flatten();
    let mut gpus: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into()).filter(is_gpu).collect();
    gpus.sort();
    gpus
}

/// A rank's GPU among all `count`. A `mask` lists the visible ones as `2,3`, or their tiles as `1.0,1.1`.
fn visible_index(mask: Option<&str>, count: usize, local_rank: usize) -> Option<usize> {
    let Some(mask) = mask else { return local_rank.checked_rem(count) };
    let visible: Vec<_> = mask.split(',').collect();
    visible[local_rank % visible.len()].split('.').next()?.trim().parse().ok()
}

/// Higher for devices that share more of the way to the processor, which their real paths in sysfs spell out. Under
/// different root complexes, it is higher within one NUMA node.
pub fn nearness(one: &Path, other: &Path) -> usize {
    let shared = one.components().zip(other.components()).take_while(|(one, other)| one == other).count();
    let node = attribute(one, "numa_node");
    2 * shared + usize::from(node.is_some() && node == attribute(other, "numa_node"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_the_visible_gpus_in_turn() {
        let taken = |mask, count| [0, 1, 2].map(|rank| visible_index(mask, count, rank));
        assert_eq!(taken(None, 2), [Some(0), Some(1), Some(0)]);
        assert_eq!(taken(None, 0), [None; 3]);
        assert_eq!(taken(Some("5, 3"), 8), [Some(5), Some(3), Some(5)]);
        assert_eq!(taken(Some("1.0,1.1,2.0"), 6), [Some(1), Some(1), Some(2)]);
        assert_eq!(taken(Some("GPU-8932f937"), 8), [None; 3]);
    }
}
