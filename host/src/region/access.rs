//! What a region allows, and how its atomics run.

use crate::{Cause, Path, Rights};

/// How peers may use a region. [`Rights`] alone convert to one.
///
/// ```
/// use bellwire::{Access, Path, Rights};
///
/// let by_the_owner = Access::new(Rights::READ | Rights::ATOMIC).atomics([Path::Progress]);
/// let region = bellwire::Context::new()?.allocate(4096, by_the_owner)?;
/// assert_eq!(region.atomic_path(), Path::Progress);
/// # Ok::<(), bellwire::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub(super) rights: Rights,
    atomics: Vec<Path>,
}

impl Access {
    /// These rights, and atomics by the CPU or else by the owner's progress.
    pub fn new(rights: Rights) -> Self {
        Self { rights, atomics: vec![Path::Cpu, Path::Progress] }
    }

    /// Has atomics take the first of these paths that the region has. Only allocated memory has
    /// [`Path::Cpu`], and all memory has [`Path::Progress`]. With none, opening the region fails with
    /// [`Cause::Unsupported`].
    ///
    /// [`Path::Nic`] needs [`mlx5`](crate::Settings::mlx5). It runs 64-bit additions and
    /// compare-swaps for peers on mlx5. Every other atomic, the owner's too, is then unsupported.
    #[must_use]
    pub fn atomics(self, priority: impl IntoIterator<Item = Path>) -> Self {
        Self { atomics: priority.into_iter().collect(), ..self }
    }

    pub(super) fn choose_atomics(&self, can_be_mapped: bool, has_nic: bool) -> Result<Path, Cause> {
        let is_there = |path: &Path| match path {
            Path::Cpu => can_be_mapped,
            Path::Nic => has_nic,
            _ => true,
        };
        self.atomics.iter().copied().find(is_there).ok_or(Cause::Unsupported)
    }
}

impl From<Rights> for Access {
    fn from(rights: Rights) -> Self {
        Self::new(rights)
    }
}
