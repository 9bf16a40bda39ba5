use std::pin::pin;

use bytes::Bytes;
use futures_util::future::{join, join_all, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{AsyncMessage, Client, Error, NoTls};

use crate::support::World;
use crate::{ROUNDS, WORKERS, block_on, exercise};

#[test]
fn tokio_postgres() {
    exercise(|world| {
        block_on(async {
            join_all((0..WORKERS).map(|number| work(world, number))).await.into_iter().for_each(Result::unwrap);
            features(world).await.unwrap();
        })
    });
}

/// A client, and the payloads of its notifications.
async fn connect(world: &World) -> Result<(Client, mpsc::UnboundedReceiver<String>), Error> {
    let (client, mut connection) = tokio_postgres::connect(&world.url(), NoTls).await?;
    let (sender, payloads) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut messages = stream::poll_fn(|context| connection.poll_message(context));
        while let Some(Ok(message)) = messages.next().await {
            if let AsyncMessage::Notification(notification) = message {
                sender.send(notification.payload().to_owned()).unwrap();
            }
        }
    });
    Ok((client, payloads))
}

async fn work(world: &World, number: i32) -> Result<(), Error> {
    let (client, _) = connect(world).await?;
    client.execute("SELECT set_config('app.tenant', $1, false)", &[&number.to_string()]).await?;
    let tenant = client.prepare("SELECT current_setting('app.tenant')::int + $1").await?;
    for round in 0..ROUNDS {
        assert_eq!(client.query_one(&tenant, &[&round]).await?.get::<_, i32>(0), number + round);
        client.execute("SELECT pg_advisory_lock($1)", &[&7_i64]).await?;
        let seen: i32 = client.query_one("SELECT n FROM counter", &[]).await?.get(0);
        client.execute("UPDATE counter SET n = $1", &[&(seen + 1)]).await?;
        assert!(client.query_one("SELECT pg_advisory_unlock($1)", &[&7_i64]).await?.get::<_, bool>(0));
    }
    Ok(())
}

async fn features(world: &World) -> Result<(), Error> {
    let (mut client, mut payloads) = connect(world).await?;

    let pipelined = (0..50).map(|n: i32| {
        let client = &client;
        async move { client.query_one("SELECT $1::int", &[&n]).await.map(|row| row.get::<_, i32>(0)) }
    });
    assert_eq!(try_join_all(pipelined).await?, (0..50).collect::<Vec<_>>());

    let sink = client.copy_in::<_, Bytes>("COPY items FROM STDIN (FORMAT binary)").await?;
    let mut writer = pin!(BinaryCopyInWriter::new(sink, &[Type::INT4, Type::TEXT]));
    for id in 0..1000 {
        writer.as_mut().write(&[&id, &"note"]).await?;
    }
    assert_eq!(writer.finish().await?, 1000);
    assert_eq!(client.copy_out("COPY items TO STDOUT").await?.try_collect::<Vec<_>>().await?.len(), 1000);

    let mut transaction = client.transaction().await?;
    let savepoint = transaction.savepoint("s").await?;
    let duplicate = savepoint.execute("INSERT INTO items VALUES (1)", &[]).await.unwrap_err();
    assert_eq!(duplicate.code(), Some(&SqlState::UNIQUE_VIOLATION));
    savepoint.rollback().await?;
    let portal = transaction.bind("SELECT id FROM items ORDER BY id", &[]).await?;
    for first in [0, 300] {
        assert_eq!(transaction.query_portal(&portal, 300).await?[0].get::<_, i32>(0), first);
    }
    transaction.commit().await?;

    client.batch_execute("LISTEN jobs").await?;
    world.observe("NOTIFY jobs, 'go'");
    assert_eq!(payloads.recv().await.unwrap(), "go");
    client.batch_execute("UNLISTEN *").await?;

    let cancel = async {
        while world.sessions("query LIKE '%pg_sleep(600)' AND state = 'active'") == 0 {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        client.cancel_token().cancel_query(NoTls).await
    };
    let (slept, cancelled) = join(client.batch_execute("SELECT pg_sleep(600)"), cancel).await;
    assert_eq!(slept.unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));
    cancelled
}
