import java.io.StringReader;
import java.net.URI;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;
import org.postgresql.PGConnection;

public class WithPgjdbc {
    static URI url;

    public static void main(String[] args) throws Exception {
        url = URI.create(args[0]);
        var workers = new ArrayList<Callable<Void>>();
        for (int i = 0; i < Integer.parseInt(args[1]); i++) {
            int number = i;
            workers.add(() -> work(number, Integer.parseInt(args[2])));
        }
        var threads = Executors.newCachedThreadPool();
        var results = threads.invokeAll(workers);
        threads.shutdown();
        for (var result : results) {
            result.get();
        }
        try (var connection = connect(); var other = connect()) {
            features(connection, other);
        }
        System.out.println("done");
    }

    static Void work(int number, int rounds) throws SQLException {
        try (var connection = connect()) {
            value(connection, "SELECT set_config('app.tenant', ?, false)", String.valueOf(number));
            connection.setClientInfo("ApplicationName", "worker " + number);
            // The fifth run of a statement prepares it under a name.
            for (int round = 0; round < rounds; round++) {
                expect(number + round, value(connection, "SELECT current_setting('app.tenant')::int + ?", round));
                value(connection, "SELECT pg_advisory_lock(?)", 7L);
                int seen = (int) value(connection, "SELECT n FROM counter");
                value(connection, "UPDATE counter SET n = ? RETURNING n", seen + 1);
                expect(true, value(connection, "SELECT pg_advisory_unlock(?)", 7L));
                expect(true, connection.isValid(30));
            }
            expect("worker " + number, value(connection, "SHOW application_name"));
        }
        return null;
    }

    static void features(Connection connection, Connection other) throws Exception {
        var postgres = connection.unwrap(PGConnection.class);
        expect(2L, postgres.getCopyAPI().copyIn("COPY items FROM STDIN", new StringReader("-1\ta\n-2\tb\n")));

        connection.setTransactionIsolation(Connection.TRANSACTION_REPEATABLE_READ);
        connection.setAutoCommit(false);
        try (var insert = connection.prepareStatement("INSERT INTO items VALUES (?)")) {
            for (int id = 0; id < 1000; id++) {
                insert.setInt(1, id);
                insert.addBatch();
            }
            expect(1000, insert.executeBatch().length);
        }
        connection.commit();
        expect("repeatable read", value(connection, "SHOW transaction_isolation"));
        try (var select = connection.prepareStatement("SELECT id FROM items ORDER BY id")) {
            select.setFetchSize(100);
            int next = -2;
            for (ResultSet rows = select.executeQuery(); rows.next(); next++) {
                expect(next, rows.getInt(1));
            }
            expect(1000, next);
        }
        // Large objects go through fast-path calls.
        var objects = postgres.getLargeObjectAPI();
        long oid = objects.createLO();
        try (var object = objects.open(oid)) {
            object.write("large".getBytes());
        }
        connection.commit();
        connection.setAutoCommit(true);
        expect("large", new String((byte[]) value(other, "SELECT lo_get(?::oid)", oid)));

        // pgjdbc prepares a statement again when it recognises the error for a changed result type.
        for (int round = 0; round < 12; round++) {
            if (round == 8) {
                other.createStatement().execute("ALTER TABLE items ADD extra int");
            }
            expect(round, value(connection, "SELECT * FROM items WHERE id = ?", round));
        }

        connection.createStatement().execute("LISTEN jobs");
        other.createStatement().execute("NOTIFY jobs, 'go'");
        expect("go", postgres.getNotifications(30_000)[0].getParameter());

        try (var sleep = connection.createStatement()) {
            sleep.setQueryTimeout(1);
            sleep.execute("SELECT pg_sleep(600)");
            throw new AssertionError("the sleep was not cancelled");
        } catch (SQLException cancelled) {
            expect("57014", cancelled.getSQLState());
        }
    }

    static Connection connect() throws SQLException {
        var login = url.getUserInfo().split(":");
        var address = "jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath();
        return DriverManager.getConnection(address, login[0], login[1]);
    }

    static Object value(Connection connection, String sql, Object... params) throws SQLException {
        try (var statement = connection.prepareStatement(sql)) {
            for (int i = 0; i < params.length; i++) {
                statement.setObject(i + 1, params[i]);
            }
            var rows = statement.executeQuery();
            rows.next();
            return rows.getObject(1);
        }
    }

    static void expect(Object wanted, Object got) {
        if (!wanted.equals(got)) {
            throw new AssertionError("wanted " + wanted + ", got " + got);
        }
    }
}
