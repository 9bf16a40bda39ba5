require "active_record"

url, workers, rounds = ARGV[0], Integer(ARGV[1]), Integer(ARGV[2])
ActiveRecord::Base.establish_connection(url)

class Widget < ActiveRecord::Base
end

def expect(wanted, got)
  raise "wanted #{wanted.inspect}, got #{got.inspect}" unless wanted == got
end

def work(connection, number, rounds)
  connection.execute("SET app.tenant = #{number}")
  widget = Widget.create!(colour: "worker #{number}")
  rounds.times do
    expect [widget.colour, widget.created_at], Widget.find(widget.id).then { |found| [found.colour, found.created_at] }
    expect number.to_s, connection.select_value("SHOW app.tenant")
    sleep 0.005 until connection.get_advisory_lock(7)
    seen = connection.select_value("SELECT n FROM counter")
    connection.execute("UPDATE counter SET n = #{seen + 1}")
    expect true, connection.release_advisory_lock(7)
    expect true, connection.active?
  end
end

# There are more workers than the five connections of the default pool, so the pool takes them in two shifts.
(0...workers).each_slice(3) do |numbers|
  threads = numbers.map do |number|
    Thread.new { ActiveRecord::Base.connection_pool.with_connection { |connection| work(connection, number, rounds) } }
  end
  threads.each(&:join)
end

connection = ActiveRecord::Base.connection
Widget.transaction do
  Widget.lock.first.update!(colour: "blue")
  Widget.transaction(requires_new: true) do
    Widget.delete_all
    raise ActiveRecord::Rollback
  end
end
expect ["blue", workers + 1], [Widget.first.colour, Widget.count]

# ActiveRecord prepares a statement again when it recognises the error for a changed result type.
expect 1, Widget.find(1).id
connection.execute("ALTER TABLE widgets ADD extra int")
expect 1, Widget.find(1).id

connection.clear_cache!
connection.reset!
expect "", connection.select_value("SELECT coalesce(current_setting('app.tenant', true), '')")
expect 1, Widget.find(1).id
puts "done"
