# One of several instances that migrate at boot. One that is refused the lock notes that, and tries again.
require "active_record"

ActiveRecord::Base.establish_connection(ARGV[0])
ActiveRecord::Migration.verbose = false
connection = ActiveRecord::Base.connection
migrations = [File.join(__dir__, "migrations/active_record")]
context = if ActiveRecord.version < Gem::Version.new("7.1")
  ActiveRecord::MigrationContext.new(migrations, connection.schema_migration)
else
  ActiveRecord::MigrationContext.new(migrations)
end

# ActiveRecord creates its own tables before it takes its lock, which races on a direct connection too.
connection.transaction do
  connection.execute("SELECT pg_advisory_xact_lock(1)")
  context.open
end

begin
  context.migrate
rescue ActiveRecord::ConcurrentMigrationError => error
  # The same class is raised when the unlock returns false, which must never happen.
  raise if error.message.include?("release")

  connection.execute("INSERT INTO items VALUES (#{Process.pid}, 'refused') ON CONFLICT DO NOTHING")
  sleep 0.05
  retry
end
puts "done"
