class CreateWidgets < ActiveRecord::Migration[6.1]
  def up
    create_table :widgets do |table|
      table.string :colour
      table.timestamps
    end
    # Keeps the lock until another instance has been refused it.
    400.times { select_value("SELECT count(*) FROM items WHERE note = 'refused'").zero? ? sleep(0.05) : break }
  end
end
