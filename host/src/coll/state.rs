//! What a worker keeps once it has a group or a provider.

use bellwire_core::coll::{Collectives, NodeAware, Provider, Standard};

use super::company::Company;
use super::crowd::Crowd;
use super::directory::Directory;
use super::trace::Trace;
use crate::os::{Native, Pages};
use crate::settings::{ProviderRules, Verdict};
use crate::transports::Engine;
use crate::worker::NoUnwinding;
use crate::{Cause, Result, Worker};

pub(crate) struct Groups {
    pub(super) collectives: Collectives<Pages>,
    pub(super) directory: Directory,
    pub(super) company: Company,
    /// Of every provider that has been offered, even if the settings leave it out.
    names: Vec<&'static str>,
}

impl Groups {
    fn add(&mut self, provider: &'static dyn Provider, verdict: Verdict) -> Result<()> {
        if let Verdict::Included(priority) = verdict {
            self.collectives.add_provider(provider, priority)?;
        }
        self.names.push(provider.name());
        Ok(())
    }

    /// Runs collectives' code, which may call a provider or an operator while buffers are lent.
    #[inline(always)]
    pub(super) fn with<T>(
        groups: &mut Native<Option<Box<Self>>>,
        code: impl FnOnce(&mut Self) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        if groups.is_inherited() {
            return Err(Cause::Forked);
        }
        let (groups, guard) = (groups.as_deref_mut().ok_or(Cause::StaleHandle)?, NoUnwinding);
        guard.end(code(groups))
    }

    /// Forgets the scratch memory, which a peer may still write.
    pub(crate) fn leak(self) {
        std::mem::forget(self.collectives);
    }
}

impl Worker {
    /// Adds a source of algorithms for the groups that are made from now on, unless the `providers`
    /// setting excludes it. If one of its methods panics, the process aborts.
    ///
    /// # Errors
    ///
    /// [`Error::Provider`](crate::Error::Provider), as for one that was built for another interface version.
    pub fn add_provider(&mut self, provider: &'static dyn Provider) -> Result<()> {
        let verdict = self.provider_rules().verdict(provider.name(), true);
        self.groups_or_new()?.add(provider, verdict)
    }

    fn provider_rules(&self) -> &ProviderRules {
        &self.engine.transport().policy.settings.providers
    }

    fn groups_or_new(&mut self) -> Result<&mut Groups> {
        if self.groups.is_inherited() {
            return Err(Cause::Forked.into());
        }
        if self.groups.is_none() {
            let collectives = Collectives::new(self.pages.clone());
            let mut groups = Groups {
                collectives,
                directory: Directory::default(),
                company: Company::default(),
                names: Vec::new(),
            };
            let own: [(&dyn Provider, _); 4] =
                [(&Standard, true), (&NodeAware, true), (&Trace, false), (&Crowd, false)];
            for (provider, is_default) in own {
                groups.add(provider, self.provider_rules().verdict(provider.name(), is_default))?;
            }
            *self.groups = Some(Box::new(groups));
        }
        Ok(self.groups.as_mut().ok_or(Cause::StaleHandle)?)
    }

    /// The state, once it is sure that the settings name no provider that is missing.
    pub(super) fn groups_to_add_to(&mut self) -> Result<&mut Groups> {
        let names = self.groups_or_new()?.names.clone();
        self.provider_rules().check_names(&names)?;
        self.groups_or_new()
    }

    #[inline(always)]
    pub(super) fn with_groups<T>(
        &mut self,
        code: impl FnOnce(&mut Groups, &mut Engine) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        Groups::with(&mut self.groups, |groups| code(groups, &mut self.engine))
    }

    /// Takes the steps that collectives can, and returns whether there were any.
    #[inline(never)]
    pub(crate) fn advance_collectives(&mut self) -> bool {
        let advance = |groups: &mut Groups, engine: &mut Engine| {
            Ok(groups.collectives.advance(engine, groups.directory.connector()))
        };
        self.with_groups(advance) == Ok(true)
    }

    /// Whether any is running.
    pub(crate) fn has_collectives(&self) -> bool {
        self.groups.as_ref().is_some_and(|groups| !groups.collectives.is_idle())
    }

    /// Does what collectives need before a sleep, and returns whether there was anything.
    pub(crate) fn tend_groups(&mut self) -> bool {
        let relay = |groups: &mut Groups, engine: &mut Engine| {
            Ok(groups.collectives.relay(engine, groups.directory.connector()))
        };
        let has_worked = (self.with_groups(relay) == Ok(true)) | self.advance_collectives();
        self.duties.is_busy |= has_worked;
        has_worked
    }
}
