//! The `providers` setting, which includes, excludes and re-ranks sources of collectives.

use super::format::{Format, items, require};
use super::{ParseError, SettingsError};

/// Stands for every provider.
const ALL: &str = "all";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Excluded,
    /// With the priority that replaces its own.
    Included(Option<i32>),
}

/// Rules as they were written. A later one overrides an earlier.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProviderRules(pub(super) Vec<String>);

fn parse_rule(rule: &str) -> Result<(&str, Verdict), ParseError> {
    let (name, verdict) = match (rule.strip_prefix(['-', '^']), rule.split_once('=')) {
        (Some(name), _) => (name, Verdict::Excluded),
        (None, Some((name, priority))) => {
            let bad = |_| ParseError::new(format!("{priority:?} is not a priority"));
            (name, Verdict::Included(Some(priority.parse().map_err(bad)?)))
        }
        (None, None) => (rule.strip_prefix('+').unwrap_or(rule), Verdict::Included(None)),
    };
    let is_name = !name.is_empty() && !name.contains(['=', ',', ' ']);
    require(is_name, &format!("{rule:?} is not a rule")).map(|()| (name, verdict))
}

impl ProviderRules {
    fn rules(&self) -> impl DoubleEndedIterator<Item = (&str, Verdict)> {
        self.0.iter().filter_map(|rule| parse_rule(rule).ok())
    }

    pub(crate) fn verdict(&self, provider: &str, is_default: bool) -> Verdict {
        let applies = |name: &str| [provider, ALL].iter().any(|it| it.eq_ignore_ascii_case(name));
        let usual = if is_default { Verdict::Included(None) } else { Verdict::Excluded };
        self.rules().rfind(|(name, _)| applies(name)).map_or(usual, |(_, verdict)| verdict)
    }

    /// Fails if a rule names none of these providers.
    pub(crate) fn check_names(&self, known: &[&str]) -> Result<(), SettingsError> {
        let is_known =
            |name: &str| known.iter().chain([&ALL]).any(|it| it.eq_ignore_ascii_case(name));
        self.rules().find(|(name, _)| !is_known(name)).map_or(Ok(()), |(name, _)| {
            Err(SettingsError::BadValue {
                origin: "providers".into(),
                value: name.into(),
                cause: ParseError::new("the worker has no such provider"),
                valid: known.join(", "),
            })
        })
    }
}

pub(super) struct Providers;

impl Format for Providers {
    type Value = ProviderRules;

    fn parse(&self, text: &str) -> Result<ProviderRules, ParseError> {
        let text = text.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let is_default = text.eq_ignore_ascii_case("default");
        Ok(ProviderRules(items(&text).filter(|_| !is_default).map(String::from).collect()))
    }

    fn print(&self, ProviderRules(rules): &ProviderRules) -> String {
        if rules.is_empty() { "default".into() } else { rules.join(",") }
    }

    fn check(&self, rules: &ProviderRules) -> Result<(), ParseError> {
        rules.0.iter().try_for_each(|rule| parse_rule(rule).map(drop))?;
        require(self.parse(&self.print(rules))? == *rules, "a rule must not be \"default\"")
    }

    fn valid(&self) -> String {
        "default, or a comma-separated list of NAME, -NAME and NAME=PRIORITY, where a name may be all"
            .into()
    }
}
