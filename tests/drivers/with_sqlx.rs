use std::path::Path;

use futures_util::future::join_all;
use sqlx::migrate::Migrator;
use sqlx::postgres::{PgAdvisoryLock, PgListener};
use sqlx::{Error, PgPool, query, query_scalar};

use crate::support::World;
use crate::{ROUNDS, WORKERS, block_on, exercise};

#[test]
fn sqlx_with_racing_migrators() {
    exercise(|world| {
        block_on(async {
            let pool = PgPool::connect(&world.url()).await.unwrap();
            let migrations = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/drivers/migrations/sqlx");
            let migrator = Migrator::new(migrations).await.unwrap();
            join_all((0..5).map(|_| migrator.run(&pool))).await.into_iter().for_each(Result::unwrap);
            assert_eq!(world.observe("SELECT count(*) FROM widgets WHERE colour = 'red'"), "1");

            join_all((0..WORKERS).map(|number| work(&pool, number))).await.into_iter().for_each(Result::unwrap);
            features(&pool, world).await.unwrap();
            pool.close().await;
        })
    });
}

async fn work(pool: &PgPool, number: i32) -> Result<(), Error> {
    let mut connection = pool.acquire().await?;
    query("SELECT set_config('app.tenant', $1, false)").bind(number.to_string()).execute(&mut *connection).await?;
    let lock = PgAdvisoryLock::new("counter");
    for round in 0..ROUNDS {
        let tenant = query_scalar::<_, i32>("SELECT current_setting('app.tenant')::int + $1").bind(round);
        assert_eq!(tenant.fetch_one(&mut *connection).await?, number + round);
        let mut guard = lock.acquire(&mut connection).await?;
        let seen: i32 = query_scalar("SELECT n FROM counter").fetch_one(&mut *guard).await?;
        query("UPDATE counter SET n = $1").bind(seen + 1).execute(&mut *guard).await?;
        guard.release_now().await?;
    }
    Ok(())
}

async fn features(pool: &PgPool, world: &World) -> Result<(), Error> {
    let mut copy = pool.acquire().await?;
    let mut rows = copy.copy_in_raw("COPY items FROM STDIN").await?;
    rows.send(&b"1\tone\n2\ttwo\n"[..]).await?;
    assert_eq!(rows.finish().await?, 2);

    // A dropped transaction is rolled back with the connection's next use.
    let mut transaction = pool.begin().await?;
    query("DELETE FROM items").execute(&mut *transaction).await?;
    drop(transaction);
    let unnamed = query_scalar::<_, i64>("SELECT count(*) FROM items WHERE id > $1").bind(0).persistent(false);
    assert_eq!(unnamed.fetch_one(pool).await?, 2);

    let mut listener = PgListener::connect_with(pool).await?;
    listener.listen("jobs").await?;
    world.observe("NOTIFY jobs, 'go'");
    assert_eq!(listener.recv().await?.payload(), "go");
    Ok(())
}
