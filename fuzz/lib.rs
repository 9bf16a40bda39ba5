//! What the targets share.

use std::io;
use std::path::Path;

use pgpin::config::Config;

/// Stands in for the disk. Its files are short and include no others.
pub fn files(path: &Path) -> io::Result<String> {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("txt") => Ok("\"app\" \"secret\"\n".into()),
        Some("conf") => Ok("host all all 0.0.0.0/0 scram-sha-256\n".into()),
        Some("ini") => Ok("[databases]\nother = host=db\n".into()),
        _ => Err(io::ErrorKind::NotFound.into()),
    }
}

/// Whatever is accepted must hold up under all that the server asks of it.
pub fn exercise(config: &Config) {
    assert!(config.threads > 0);
    assert!(config.settings().is_sorted_by(|left, right| left.key <= right.key));
    config.timeout_chains();
    for database in ["app", "other", ""] {
        if let Some(route) = config.route(database, "app") {
            assert!(route.pool.size > 0 && !route.pool.url.hosts.is_empty());
            assert!(!route.timeouts.lease().is_zero());
        }
    }
}
