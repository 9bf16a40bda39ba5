//! What one pool finds in its database's code that keeps pgpin from sharing backends safely or quickly.

use super::report::{Check, Finding};
use super::visit::Visit;

pub(super) fn check(visit: &Visit) -> Vec<Finding> {
    let (Some(profile), Some(catalog)) = (visit.profile(), visit.catalog()) else { return Vec::new() };
    let (database, mut findings) = (&visit.route.pool.database, Vec::new());
    if !catalog.unknown_libraries().is_empty() {
        let libraries = catalog.unknown_libraries().join(", ");
        let message = format!("pgpin does not know whether these C libraries keep state between calls: {libraries}");
        let cure = "Add any that do to stateful_libraries, or one client may see what another has left in them.";
        findings.push(Finding::note(Check::Code, database, message, cure));
    }
    if catalog.hides_functions() {
        let message = "pg_proc cannot be read, so every call of a function costs a state check";
        findings.push(Finding::note(Check::Code, visit.name(), message, "GRANT SELECT ON pg_proc to the role."));
    }
    if profile.login_leaves_state {
        let message = "a login trigger leaves more than fixed settings, so each backend serves only one client";
        let cure = "Have it set only settings that its text names, to the same values at each login.";
        findings.push(Finding::note(Check::Code, visit.name(), message, cure));
    }
    findings
}
