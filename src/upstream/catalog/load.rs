use std::sync::Arc;

use crate::sql::Catalog;
use crate::upstream::Connection;
use crate::wire::PgError;

#[derive(Default)]
pub(super) struct Loader {}

impl Loader {
    pub(super) async fn refresh(
        &mut self,
        _connection: &mut Connection,
        _old: Arc<Catalog>,
    ) -> Result<Option<(Catalog, bool)>, PgError> {
        Ok(None)
    }
}
