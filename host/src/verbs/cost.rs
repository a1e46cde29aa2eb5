//! What moving bytes through a port costs, and the choices that follow from that.
//!
//! Speeds and places are the machine's own account. The fixed times are estimates for a recent adapter
//! and CPU, and have not been measured.

use std::fs;
use std::path::Path;

/// What the kernel calls the distance from a NUMA node to itself.
const LOCAL_DISTANCE: u32 = 10;
/// An adapter's half of the way between two machines, and what each PCI switch and each unit of NUMA
/// distance adds to that.
const ADAPTER_NS: u32 = 600;
const SWITCH_NS: u32 = 150;
const DISTANCE_NS: u32 = 10;
/// The rate at which a CPU copies frames, and about how many bytes one holds.
const COPY_MEGABITS: u32 = 80_000;
const FRAME_BYTES: usize = 8 << 10;
/// What both sides spend on a lane's part in a transfer: registration, a request and a completion.
const LANE_NS: u64 = 1000;
/// Ports are ranked by their time for a message of this size.
const TYPICAL_BYTES: usize = 64 << 10;

/// Where a device sits, as seen from the calling thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) numa_distance: u32,
    pub(crate) pci_switches: u32,
    /// What its PCI link can carry, for all its ports together.
    pub(crate) slot_megabits: u32,
}

impl Place {
    /// `device` is its directory under `sys`. What is not told there counts as near and fast.
    pub(crate) fn find(sys: &Path, device: &str, cpu: usize) -> Self {
        let device = sys.join(device);
        // A path leads through a root port, two ports of each switch, and the device.
        let path = fs::canonicalize(&device).unwrap_or_default();
        let is_function = |name: &&str| name.len() >= 12 && name.matches(':').count() == 2;
        let functions = path.iter().filter_map(|name| name.to_str()).filter(is_function).count();
        Self {
            numa_distance: distance(sys, &device, cpu).unwrap_or(LOCAL_DISTANCE),
            pci_switches: functions.saturating_sub(2) as u32 / 2,
            slot_megabits: slot_megabits(&device).unwrap_or(u32::MAX),
        }
    }

    /// The cost of a port here. Each unit of NUMA distance is taken to cost 1% of its speed.
    pub(crate) fn cost(&self, link_megabits: u32) -> Cost {
        let far = self.numa_distance.saturating_sub(LOCAL_DISTANCE);
        let megabits = u64::from(link_megabits.min(self.slot_megabits)) * 100;
        Cost {
            latency_ns: ADAPTER_NS + self.pci_switches * SWITCH_NS + far * DISTANCE_NS,
            megabits: (megabits / u64::from(100 + far)) as u32,
        }
    }
}

fn first_word<T: std::str::FromStr>(file: &Path) -> Option<T> {
    fs::read_to_string(file).ok()?.split_whitespace().next()?.parse().ok()
}

fn slot_megabits(device: &Path) -> Option<u32> {
    let gigatransfers: f64 = first_word(&device.join("current_link_speed"))?;
    let width: f64 = first_word(&device.join("current_link_width"))?;
    Some((gigatransfers * width * 1000.0) as u32).filter(|&megabits| megabits != 0)
}

fn distance(sys: &Path, device: &Path, cpu: usize) -> Option<u32> {
    let (theirs, nodes): (u32, _) =
        (first_word(&device.join("numa_node"))?, sys.join("devices/system/node"));
    // A node's row has a column for each node that there is, and numbers may be missing.
    let number =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok();
    let mut all: Vec<u32> = fs::read_dir(&nodes).ok()?.flatten().filter_map(number).collect();
    all.sort_unstable();
    let column = all.iter().position(|it| nodes.join(format!("node{it}/cpu{cpu}")).exists())?;
    let row = fs::read_to_string(nodes.join(format!("node{theirs}/distance"))).ok()?;
    row.split_whitespace().nth(column)?.parse().ok()
}

/// The cost of one port, or of the lane between two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cost {
    pub(crate) latency_ns: u32,
    pub(crate) megabits: u32,
}

#[inline]
fn transfer_ns(bytes: usize, megabits: u32) -> u64 {
    bytes as u64 * 8000 / u64::from(megabits.max(1))
}

impl Cost {
    /// The lane from this port to another.
    pub(crate) fn to(self, other: Self) -> Self {
        Self {
            latency_ns: self.latency_ns.saturating_add(other.latency_ns),
            megabits: self.megabits.min(other.megabits).max(1),
        }
    }

    /// The lower, the better a port is for all messages.
    pub(crate) fn rank(self) -> u64 {
        self.read_ns(TYPICAL_BYTES)
    }

    /// How long it takes to ask for `bytes` and get them.
    #[inline]
    pub(crate) fn read_ns(self, bytes: usize) -> u64 {
        2 * u64::from(self.latency_ns) + transfer_ns(bytes, self.megabits)
    }

    /// The longest message that arrives sooner in frames than by an offer and a read. The copies at
    /// both ends overlap the wire, except for the first and the last.
    pub(crate) fn eager_bytes(self) -> usize {
        let ends_ns = 2 * transfer_ns(FRAME_BYTES, COPY_MEGABITS);
        let is_sooner = |&bytes: &usize| {
            ends_ns + transfer_ns(bytes, self.megabits.min(COPY_MEGABITS))
                <= LANE_NS + self.read_ns(bytes)
        };
        [64 << 10, 32 << 10, 16 << 10].into_iter().find(is_sooner).unwrap_or(FRAME_BYTES)
    }

    /// The shortest transfer that ends sooner if `second` takes its share, if any does.
    pub(crate) fn stripe_bytes(self, second: Self) -> Option<usize> {
        let both = Self {
            latency_ns: self.latency_ns.max(second.latency_ns),
            megabits: self.megabits.saturating_add(second.megabits),
        };
        let is_sooner = |&bytes: &usize| LANE_NS + both.read_ns(bytes) < self.read_ns(bytes);
        (16..=30).map(|power| 1 << power).find(is_sooner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEAR: Place = Place { numa_distance: 10, pci_switches: 0, slot_megabits: u32::MAX };
    const FAR: Place = Place { numa_distance: 32, pci_switches: 1, ..NEAR };

    fn lane(place: Place, gigabits: u32) -> Cost {
        place.cost(gigabits * 1000).to(place.cost(gigabits * 1000))
    }

    #[test]
    fn a_place_is_read_from_sysfs() {
        let sys = tempfile::TempDir::new().unwrap();
        let device = "devices/pci0000:80/0000:80:01.0/0000:81:00.0/0000:82:04.0/0000:83:00.1";
        for (directory, file, text) in [
            (device, "numa_node", "10\n"),
            (device, "current_link_speed", "16.0 GT/s PCIe\n"),
            (device, "current_link_width", "8\n"),
            ("devices/system/node/node0", "cpu0", ""),
            ("devices/system/node/node2", "cpu1", ""),
            ("devices/system/node/node10", "distance", "32 12 10\n"),
        ] {
            fs::create_dir_all(sys.path().join(directory)).unwrap();
            fs::write(sys.path().join(directory).join(file), text).unwrap();
        }
        std::os::unix::fs::symlink(device, sys.path().join("adapter")).unwrap();
        let found = Place { slot_megabits: 128_000, ..FAR };
        assert_eq!(Place::find(sys.path(), "adapter", 0), found);
        assert_eq!(Place::find(sys.path(), "adapter", 1), Place { numa_distance: 12, ..found });
        assert_eq!(Place::find(sys.path(), "virtual", 0), NEAR);
    }

    #[test]
    fn of_equal_ports_the_nearest_is_best_but_speed_counts_for_more() {
        let best_first = [
            NEAR.cost(200_000),
            Place { pci_switches: 1, ..NEAR }.cost(200_000),
            FAR.cost(200_000),
            Place { slot_megabits: 64_000, ..NEAR }.cost(400_000),
            NEAR.cost(25_000),
        ];
        assert!(best_first.map(Cost::rank).is_sorted_by(|better, worse| better < worse));
    }

    #[test]
    fn reads_start_sooner_on_faster_and_nearer_lanes() {
        let lanes = [lane(NEAR, 25), lane(NEAR, 100), lane(NEAR, 200), lane(NEAR, 400)];
        assert_eq!(lanes.map(|lane| lane.eager_bytes() >> 10), [64, 64, 16, 16]);
        assert_eq!(lane(FAR, 200).eager_bytes(), 32 << 10);
        assert_eq!(NEAR.cost(400_000).to(NEAR.cost(25_000)).eager_bytes(), 64 << 10);
    }

    #[test]
    fn a_slower_or_farther_second_lane_joins_later() {
        let seconds = [lane(NEAR, 400), lane(FAR, 400), lane(NEAR, 100)];
        let sizes = seconds.map(|second| lane(NEAR, 400).stripe_bytes(second).unwrap() >> 10);
        assert_eq!(sizes, [128, 512, 256]);
    }
}
