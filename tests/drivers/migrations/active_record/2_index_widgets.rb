class IndexWidgets < ActiveRecord::Migration[6.1]
  disable_ddl_transaction!

  def up
    execute "INSERT INTO widgets (colour, created_at, updated_at) VALUES ('red', now(), now())"
    add_index :widgets, :colour, algorithm: :concurrently
  end
end
